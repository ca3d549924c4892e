"""With shared prefixes, the layers see fewer tokens and training gives the same results."""

import os
from functools import partial

import pytest

from tests.harness import datasets, long
from tests.harness.backends import REAL_TE
from tests.harness.fake_npu import on_npu
from tests.harness.layer_work import layer_work, record_layer_work
from tests.harness.methods import RERANKER_TOKENS, method_job
from tests.harness.probes import count_as_upstream
from tests.harness.training import BF16, ON_GPU, RESUMABLE, SHARED, resume_flags, train, without
from tests.matrix.configurations import Configuration

SYSTEM = {'system': 'You answer with colours, numbers and animals.'}
IS_ON = 'Common prefixes are computed once'
IS_OFF = 'SWIFT_GUARD_SHARE_PREFIX has no effect: '


def assert_same(shared, plain, metrics=('loss', 'grad_norm'), tolerance=1e-4):
    for metric in metrics:
        assert shared.metric(metric) == pytest.approx(plain.metric(metric), rel=tolerance), metric


def assert_same_with_less_work(flags, folder, *setups, metrics=('loss', 'grad_norm'), env=None, **options):
    env = {**SHARED, **(env or {})}
    setups = (record_layer_work, *setups)
    plain = train(flags, folder / 'plain', *setups, env={**env, **without('share-prefix')}, **options)
    shared = train(flags, folder / 'shared', *setups, env=env, **options)
    assert_same(shared, plain, metrics)
    assert 0 < layer_work(shared.output_dir) < 0.85 * layer_work(plain.output_dir), shared.job.output
    return shared


def test_a_prompt_goes_through_the_layers_once(dpo, tmp_path):
    flags = {**dpo, **SYSTEM, 'train_iters': 3}
    shared = assert_same_with_less_work(flags, tmp_path)
    assert shared.job.output.count(IS_ON) == 1


def count_logits():
    """The rank's result is the number of tokens whose logits were computed."""
    from mcore_bridge.model import GPTModel

    compute_loss = GPTModel.compute_language_model_loss
    counts = []

    def counting(self, labels, logits):
        counts.append(len(logits))
        return compute_loss(self, labels, logits)

    count_as_upstream(__file__)
    GPTModel.compute_language_model_loss = counting
    return lambda: sum(counts)


@pytest.mark.long
def test_copies_share_their_logits_only_if_their_labels_are_equal(sft, tmp_path):
    """Both samples begin with the same dialogue, whose response is supervised in only one of them."""
    rows = []
    for index, row in enumerate(datasets.chat_rows(8)):
        response = {'role': 'assistant', 'content': 'the same response', 'loss': index % 2 == 0}
        rows.append({'messages': [{'role': 'user', 'content': 'the same question'}, response, *row['messages']]})
    flags = {**sft, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows), 'train_iters': 2}
    plain = train(flags, tmp_path / 'plain', count_logits)
    shared = train(flags, tmp_path / 'shared', count_logits, env=SHARED)
    assert_same(shared, plain)
    assert shared.job.results[0] < 0.9 * plain.job.results[0]


@pytest.mark.long
@pytest.mark.parametrize(
    'configuration',
    [
        Configuration('tied', 'dpo', tp=2, sp=True, pp='even'),
        Configuration('hybrid-mtp', 'sft', tp=2, sp=True, ep=2, recompute='full'),
        Configuration('dense', 'dpo', 'lora', pp='virtual', recompute='selective'),
    ],
    ids=str,
)
def test_a_parallel_layout(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, SHARED)
    shared_work = layer_work(prefix_bench.folder(configuration, SHARED))
    assert shared_work < 0.95 * layer_work(prefix_bench.folder(configuration))


@pytest.mark.long
@pytest.mark.parametrize('version', REAL_TE)
@pytest.mark.parametrize(
    'configuration',
    [Configuration('moe', 'dpo', tp=2, sp=True, ep=2), Configuration('tied', 'sft', 'lora', recompute='selective')],
    ids=str,
)
def test_on_transformer_engine(prefix_bench, configuration, version):
    assert not prefix_bench.faults(configuration, SHARED, kernels=version)
    assert IS_ON in prefix_bench.output(configuration, SHARED, kernels=version)


@pytest.mark.long
def test_on_the_simulated_npu(dpo, tmp_path):
    assert_same_with_less_work({**dpo, **SYSTEM, 'train_iters': 2}, tmp_path, **on_npu())


AUXILIARY_LOSSES = {'moe_aux_loss_coeff': 0.1, 'moe_z_loss_coeff': 0.01, 'moe_router_load_balancing_type': 'aux_loss'}
ROUTER_CASES = {
    'one-rank': (1, {}),
    'recomputed': (1, {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}),
    'lora': (1, {'tuner_type': 'lora', 'target_modules': ['all-linear', 'all-router'], 'merge_lora': False}),
    'split-and-recomputed-alone': (
        2,
        {
            'tensor_model_parallel_size': 2,
            'sequence_parallel': True,
            'expert_model_parallel_size': 2,
            'recompute_granularity': 'selective',
            'recompute_modules': ['moe', 'core_attn'],
        },
    ),
}


@pytest.mark.long
@pytest.mark.parametrize('case', ROUTER_CASES)
def test_a_router_counts_every_copy_of_a_token(sft, tiny, tmp_path, case):
    ranks, own_flags = ROUTER_CASES[case]
    flags = {**sft, **tiny('qwen3_moe'), **SYSTEM, **AUXILIARY_LOSSES, **own_flags, 'train_iters': 2}
    metrics = ('loss', 'grad_norm', 'load_balancing_loss', 'z_loss')
    assert_same_with_less_work(flags, tmp_path, metrics=metrics, ranks=ranks)


@pytest.mark.long
@pytest.mark.parametrize('method', ['rm', 'classes', 'infonce', 'listwise_reranker', 'channels'])
def test_other_methods(sft, tmp_path, method):
    assert_same_with_less_work({**method_job(method, sft, tmp_path), **SYSTEM}, tmp_path, env=RERANKER_TOKENS)


@pytest.mark.long
def test_kto(sft, tmp_path):
    rows = [{**row, 'label': index % 2 == 0} for index, row in enumerate(datasets.chat_rows(12))]
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    assert_same_with_less_work({**sft, **SYSTEM, 'rlhf_type': 'kto', 'dataset': dataset, 'train_iters': 3}, tmp_path)


@pytest.mark.long
def test_the_check_leaves_the_gathering_of_parameters_intact(sft, tmp_path):
    flags = {**sft, **SYSTEM, 'overlap_grad_reduce': True, 'overlap_param_gather': True, 'train_iters': 3}
    flags.update(split_dataset_ratio=0.2, eval_steps=2)
    plain = train(flags, tmp_path / 'plain', ranks=2)
    shared = train(flags, tmp_path / 'shared', ranks=2, env=SHARED)
    assert_same(shared, plain)
    assert IS_ON in shared.job.output


@pytest.mark.long
def test_a_resume_is_exact_and_may_turn_sharing_off(dpo, tmp_path):
    flags = {**dpo, **SYSTEM, **RESUMABLE, 'save_steps': 2}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', env=SHARED)
    resumed = resume_flags(flags, uninterrupted.checkpoint(2))
    assert train(resumed, tmp_path / 'shared', env=SHARED).losses == uninterrupted.losses[2:]
    assert train(resumed, tmp_path / 'plain').losses == pytest.approx(uninterrupted.losses[2:], rel=1e-4)


@pytest.mark.long
def test_the_check_passes_in_bf16(vision_sft, data, tmp_path):
    flags = {**vision_sft, **SYSTEM, **BF16, 'dataset': data['chat'], 'train_iters': 2}
    shared = train(flags, tmp_path / 'shared', env=SHARED)
    assert_same(shared, train(flags, tmp_path / 'plain'), tolerance=2e-2)
    assert IS_ON in shared.job.output


def plant_an_unlisted_class():
    """Give the model a subclass of the MLP, which computes what the MLP does."""
    from megatron.core.transformer.mlp import MLP

    unlisted = type('UnknownMLP', (MLP,), {'__module__': 'megatron.core.transformer.mlp'})
    initialise = MLP.__init__

    def initialise_as_unlisted(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self.__class__ = unlisted

    MLP.__init__ = initialise_as_unlisted


def plant_a_token_shift(as_upstream=True):
    """Make the listed MLP class add each token's predecessor to it, as a new release of upstream might."""
    from megatron.core.transformer.mlp import MLP

    forward = MLP.forward
    MLP.forward = lambda self, hidden, *args, **kwargs: forward(self, hidden + hidden.roll(1, 0), *args, **kwargs)
    if as_upstream:
        count_as_upstream(__file__)


def plant_a_direct_call_of_attention():
    """Make attention call its kernel's class, and so bypass the kernel's module."""
    from megatron.core.transformer import attention

    attention.apply_module = lambda module: partial(type(module).forward, module)


def plant_a_shift_on_the_last_stage():
    if os.environ['RANK'] == '1':
        plant_a_token_shift()


@pytest.mark.parametrize(
    'plant, ranks, reason',
    [
        (plant_an_unlisted_class, 1, 'the model has a layer of the class megatron.core.transformer.mlp.UnknownMLP'),
        (plant_a_token_shift, 1, 'on a test batch, sharing changed the output of layer 1'),
        long(plant_a_shift_on_the_last_stage, 2, 'on a test batch, sharing changed the output of layer 3'),
        long(plant_a_direct_call_of_attention, 1, 'a test batch failed with'),
        long(partial(plant_a_token_shift, as_upstream=False), 1, f'the code in {__file__}'),
    ],
    ids=['unlisted', 'missed-mixer', 'missed-on-one-stage', 'bypassed-kernel', 'plugin'],
)
def test_an_unsafe_model_trains_without_sharing(dpo, tmp_path, plant, ranks, reason):
    flags = {**dpo, **SYSTEM, 'train_iters': 2, 'pipeline_model_parallel_size': ranks}
    asked = train(flags, tmp_path / 'asked', plant, ranks=ranks, env=SHARED)
    plain = train(flags, tmp_path / 'plain', plant, ranks=ranks)
    assert asked.job.output.count(IS_OFF + reason) == 1
    assert asked.metric('grad_norm') == plain.metric('grad_norm')


@pytest.mark.long
@pytest.mark.parametrize(
    'flags, env, reason',
    [
        ({'padding_free': False}, {}, 'the batches are padded'),
        ({'tuner_type': 'lora', 'lora_dropout': 0.1}, {'SWIFT_GUARD_LORA_FLAGS': 'apply'}, 'dropout gives each copy'),
    ],
    ids=['padded', 'lora-dropout'],
)
def test_a_job_that_cannot_share_says_why(sft, tmp_path, flags, env, reason):
    run = train({**sft, **flags, 'train_iters': 1}, tmp_path, env={**SHARED, **env})
    assert len(run.losses) == 1
    assert run.job.output.count(IS_OFF + reason) == 1


def count_device_reads():
    """The rank's result is the number of times that a training step reads a tensor on the simulated NPU."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer
    from torch.overrides import TorchFunctionMode

    reading = {getattr(torch.Tensor, name) for name in ('item', 'tolist', 'cpu', '__int__', '__bool__', '__index__')}
    reads = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in reading and args[0].device.type != 'cpu':
                reads.append(function.__name__)
            return function(*args, **(kwargs or {}))

    train_step = Trainer.train_step

    def counted_step(self, iterator):
        with Counting():
            return train_step(self, iterator)

    Trainer.train_step = counted_step
    return lambda: len(reads)


@pytest.mark.long
def test_sharing_adds_no_read_from_the_device(sft, tmp_path):
    flags = {**sft, **SYSTEM, 'train_iters': 1}
    plain = train(flags, tmp_path / 'plain', count_device_reads, **on_npu())
    shared = train(flags, tmp_path / 'shared', count_device_reads, **on_npu(SHARED))
    assert IS_ON in shared.job.output
    assert 0 < shared.job.succeeded().results[0] <= plain.job.succeeded().results[0]


@pytest.mark.parametrize('device', [pytest.param('cuda', marks=pytest.mark.accelerator), long('cpu')])
@pytest.mark.parametrize('job', ['dpo', 'vision_sft'])
def test_on_one_device(request, data, tmp_path, job, device):
    flags = {**request.getfixturevalue(job), **SYSTEM, 'train_iters': 2}
    if job == 'vision_sft':
        flags['dataset'] = data['chat']
    assert_same_with_less_work(flags, tmp_path, env=ON_GPU if device == 'cuda' else {})
