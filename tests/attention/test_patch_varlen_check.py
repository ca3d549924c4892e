"""varlen-check: an invalid packed batch stops the job, and a valid one is prepared without a device sync."""

import copy
import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.ranks import in_process, run_ranks
from tests.harness.training import train, without


def shift_positions_of_the_third_batch():
    """Keep a sample's position ids from restarting at 0, so that it would attend to the sample before it."""
    from swift.template import Template

    collate = Template.data_collator
    batches = itertools.count(1)

    def faulty(self, *args, **kwargs):
        batch = collate(self, *args, **kwargs)
        if next(batches) == 3:
            second_start = int((batch['position_ids'][0] == 0).nonzero()[1])
            batch['position_ids'][0, second_start:] += 1
        return batch

    Template.data_collator = faulty


def test_a_bad_batch_is_named_instead_of_trained_on(sft, tmp_path):
    unpatched = train(sft, tmp_path / 'unpatched', shift_positions_of_the_third_batch, env=without('varlen-check'))
    assert len(unpatched.losses) == 5
    error = train(sft, tmp_path / 'patched', shift_positions_of_the_third_batch).job.errors[0]
    assert 'A packed batch in step 2 on rank 0' in error
    assert 'each of its 2 samples must start a sequence' in error
    assert 'Its first token ids are [257,' in error


def megatron_args(**changes):
    """Return the few flags that upstream reads while it prepares a batch."""
    defaults = {
        'task_type': 'causal_lm',
        'padding_free': True,
        'pipeline_model_parallel_size': 1,
        'tensor_model_parallel_size': 1,
        'sequence_parallel': False,
        'context_parallel_size': 1,
        'cp_partition_mode': 'zigzag',
        'fp8_recipe': 'delayed',
        'fp8_format': None,
        'attention_backend': 'flash',
    }
    return SimpleNamespace(**{**defaults, **changes})


def prepare_batch(args, data):
    """Run upstream's preparation of a batch, without splitting the sequences for context parallelism."""
    from swift.megatron.trainers import MegatronTrainer, base, utils

    utils.get_batch_on_this_cp_rank = base.get_batch_on_this_cp_rank = lambda args, batch: batch
    trainer = object.__new__(MegatronTrainer)
    trainer.args = args
    trainer.state = SimpleNamespace(iteration=0)
    return trainer._prepare_batch(data)


def prepare_on_a_device_that_cannot_be_read():
    """Prepare a batch on the meta device, where any read of a value raises."""
    import torch
    from swift.megatron.trainers import utils
    from swift.utils import to_device

    utils.to_device = lambda data, device, non_blocking: to_device(data, 'meta')
    ids = torch.tensor([[0, 1, 2, 0, 1]])
    samples = {'seq_lens': [3, 2]} if hasattr(utils, 'prepare_batch') else {'num_samples': 2}  # before ms-swift 4.3
    batch = prepare_batch(megatron_args(), {'input_ids': ids, 'labels': ids, 'position_ids': ids, **samples})
    packed = batch['packed_seq_params']
    devices = {value.device.type for value in vars(packed).values() if torch.is_tensor(value)}
    return {'num_samples': packed.num_samples, 'devices': devices}


def test_nothing_is_read_back_from_the_device():
    unpatched = run_ranks(prepare_on_a_device_that_cannot_be_read, env=without('varlen-check'))
    assert 'in get_packed_seq_params' in unpatched.errors[0]
    assert in_process(prepare_on_a_device_that_cannot_be_read) == {'num_samples': 2, 'devices': {'meta'}}


def draw_sample(rng, rows, packing):
    """Return a copy of a random row, or with packing a list of one to three of them."""
    if packing:
        return [copy.deepcopy(row) for row in rng.sample(rows, rng.randint(1, 3))]
    return copy.deepcopy(rng.choice(rows))


def prepare_collated_batches(flags, mode):
    """Prepare seeded batches from upstream's collator under each layout, and return their metadata as text."""
    import torch
    from swift.arguments import BaseArguments
    from swift.megatron.utils import get_padding_to

    names = {'model', 'model_type', 'template', 'external_plugins'} & flags.keys()
    base = BaseArguments(use_hf=True, **{name: str(flags[name]) for name in names})
    with torch.device('meta'):
        model, processor = base.get_model_processor(return_dummy_model=True)
    template = base.get_template(processor)
    template.model = model
    template.use_megatron = True
    template.set_mode(mode)
    rows = [
        template.encode(json.loads(line), return_length=True)
        for line in Path(flags['dataset']).read_text().splitlines()
    ]

    rng = random.Random(0)
    prepared = []
    layouts = itertools.product([True, False], [True, False], [1, 2, 8], [1, 2, 4], ['flash', 'fused'])
    for padding_free, packing, tp, cp, backend in layouts:
        if packing and not padding_free:
            continue
        args = megatron_args(
            padding_free=padding_free,
            tensor_model_parallel_size=tp,
            sequence_parallel=tp > 1,
            context_parallel_size=cp,
            attention_backend=backend,
        )
        template.padding_free = padding_free
        template.packing = packing
        template.sequence_parallel_size = cp
        for size in (1, 2, 3):
            samples = [draw_sample(rng, rows, packing) for _ in range(size)]
            batch = prepare_batch(args, template.data_collator(samples, padding_to=get_padding_to(args)))
            packed = vars(batch.get('packed_seq_params', SimpleNamespace()))
            prepared.append({name: repr(value) for name, value in {**packed, 'keys': sorted(batch)}.items()})
    return prepared


@pytest.mark.parametrize('job, mode', [('sft', 'train'), ('dpo', 'rlhf'), ('vision_sft', 'train')])
def test_every_batch_of_upstreams_collator_passes_and_is_unchanged(request, job, mode):
    flags = request.getfixturevalue(job)
    prepared = in_process(prepare_collated_batches, flags, mode)
    assert sum('cu_seqlens_q' in batch for batch in prepared) == 108
    assert prepared == in_process(prepare_collated_batches, flags, mode, env=without('varlen-check'))
