"""Run one configuration, and measure how far it is from one rank and from transformers."""

import itertools
import random
from functools import cache

from tests.harness import ROOT, datasets
from tests.harness.backends import PORTABLE
from tests.harness.layer_work import record_layer_work
from tests.harness.micro_batches import record_micro_batches, recorded_micro_batches
from tests.harness.ranks import in_process
from tests.harness.reference import encode, reference_history
from tests.harness.tensors import read_checkpoint, worst_difference
from tests.harness.training import EXACT, train
from tests.matrix.configurations import FAMILIES, Configuration
from tests.matrix.gradients import capture_first_gradients

TOLERANCE = 1e-4
QUANTITIES = ('loss', 'grad_norm', 'gradients', 'weights')
STEPS = 2
ROWS_PER_STEP = 8
# Adam's default epsilon turns the rounding error of a gradient that is nearly 0 into a full-sized step.
TRAINING = {**EXACT, 'train_iters': STEPS, 'global_batch_size': ROWS_PER_STEP, 'lr': 3e-3, 'adam_eps': 1e-3}
LORA = {'tuner_type': 'lora', 'lora_dropout': 0, 'merge_lora': False}


def _rows(folder, with_images):
    """Return rows that differ in length, but so little that two rows always fill a pack and three never fit."""
    rng = random.Random(3)
    count = STEPS * ROWS_PER_STEP
    rows = datasets.image_rows(count, folder) if with_images else datasets.chat_rows(count)

    def text(low, high):
        return ''.join(rng.choices('abcdefghijklmnopqrstuvwxyz', k=rng.randint(low, high)))

    for row in rows:
        question, answer = row['messages']
        question['content'], answer['content'] = '<image>' * len(row.get('images', ())) + text(8, 12), text(12, 20)
        row['rejected_response'] = text(12, 20)
    return rows


def _with_common_prefixes(rows):
    """Give the rows one system prompt. Only each step's first row keeps its image, as images prevent sharing."""
    for index, row in enumerate(rows):
        if index % ROWS_PER_STEP and row.pop('images', None):
            row['messages'][0]['content'] = row['messages'][0]['content'].removeprefix('<image>')
        row['messages'].insert(0, {'role': 'system', 'content': 'Answer in letters.'})
    return rows


def _pack_length(flags):
    lengths = [sum(row['lengths']) for row in encode(flags)]
    assert 3 * min(lengths) > 2 * max(lengths)
    return 2 * max(lengths)


def _save_adapter_with_random_b():
    """Set up a job to save an adapter with random B matrices, and not to train.

    Every layout must start from the same adapter. B must not be 0, because A would then get no gradient.
    """
    import torch
    from swift.megatron.trainers import MegatronTrainer

    def save_only(trainer, *datasets):
        for name, parameter in trainer.unwrapped_models[0].named_parameters():
            if 'lora_B' in name:
                torch.nn.init.normal_(parameter.data, std=0.02)
        trainer.save_checkpoint()

    MegatronTrainer.train = save_only


class Bench:
    """Trains configurations, and compares them with one rank and with transformers. Each distinct job runs once."""

    def __init__(self, tiny, backend, folder, ragged=False, common_prefixes=False):
        self._common_prefixes = common_prefixes
        self._ragged = ragged
        self._tiny = tiny
        self._backend = backend
        self._folder = folder
        self._runs = itertools.count()
        self.job_flags = cache(self._job_flags)
        self.outcome = cache(self._outcome)
        self._adapter = cache(self._make_adapter)
        self._pack_length = cache(self._measure_pack_length)

    def _new_folder(self):
        folder = self._folder / str(next(self._runs))
        folder.mkdir()
        return folder

    def _job_flags(self, model, method, tuner):
        """Return the flags of the job on one rank, with its dataset and, for LoRA, its initial adapter."""
        flags = {**TRAINING, **self._tiny(FAMILIES[model])}
        folder = self._new_folder()
        rows = _rows(folder, with_images=model.startswith('hybrid'))
        rows = datasets.with_ragged_answers(rows, seed=1) if self._ragged else rows
        rows = _with_common_prefixes(rows) if self._common_prefixes else rows
        if model.startswith('hybrid'):
            flags['external_plugins'] = ROOT / 'tests/harness/vision_plugin.py'
        if method == 'dpo':
            flags['rlhf_type'] = 'dpo'
        else:
            rows = [{key: value for key, value in row.items() if key != 'rejected_response'} for row in rows]
        if tuner == 'lora':
            flags.update(LORA, adapters=self._adapter(model))
        return {**flags, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows)}

    def _make_adapter(self, model):
        flags = {**self.job_flags(model, 'sft', 'full'), **Configuration(model).flags(), **LORA}
        return train(flags, self._new_folder(), _save_adapter_with_random_b).checkpoint(0)

    def _measure_pack_length(self, model, method):
        return in_process(_pack_length, self.job_flags(model, method, 'full'))

    def flags(self, configuration):
        """Return the flags of the job in this configuration's layout."""
        flags = {**self.job_flags(*configuration[:3]), **configuration.flags()}
        if configuration.method == 'dpo':
            flags['ref_adapters'] = flags.get('adapters')  # named, so that unpatched ms-swift has the same reference
        if configuration.averages_each_micro_batch:
            flags['micro_batch_size'] = 1
        if configuration.batching == 'packing':
            flags.update(
                packing=True, packing_strategy='sequential', packing_length=self._pack_length(*configuration[:2])
            )
            flags.update(micro_batch_size=1, global_batch_size=ROWS_PER_STEP // 2)
            flags['dataloader_multiprocessing_context'] = 'fork'
        return flags

    def _outcome(self, configuration, kernels, *env):
        """Train, and return the run's folder with the losses, gradients and weights, or with the first real error."""
        options = {'ranks': configuration.ranks, 'env': dict(env)}
        flags = self.flags(configuration)
        run = self._backend(kernels).train(
            flags, self._new_folder(), capture_first_gradients, record_micro_batches, record_layer_work, **options
        )
        if any(run.job.exit_codes):
            errors = [error for error in run.job.errors if error]
            first_error = min(errors, key=lambda error: 'Connection' in error, default='no rank finished')
            return {'folder': run.output_dir, 'error': first_error}
        return {
            'folder': run.output_dir,
            'output': run.job.output,
            'loss': run.losses,
            'grad_norm': run.metric('grad_norm'),
            'gradients': run.job.results[0],
            'weights': read_checkpoint(run.checkpoint(STEPS)),
            'assignments': recorded_micro_batches(run.output_dir),
        }

    def folder(self, configuration, env=None, kernels=PORTABLE):
        """Return the output folder of the run that `differences` and `faults` measure for the same arguments."""
        return self.outcome(configuration, kernels, *(env or {}).items())['folder']

    def output(self, configuration, env=None, kernels=PORTABLE):
        """Return what the ranks of that run have printed."""
        return self.outcome(configuration, kernels, *(env or {}).items())['output']

    def was_rebalanced(self, configuration, env):
        """Return whether the first step has a micro-batch that unpatched ms-swift would not have formed."""

        def rows(outcome):
            batches = (batch for rank in outcome['assignments'][0] for batch in rank)
            return [batch[: len(batch) // 2] if configuration.method == 'dpo' else batch for batch in batches]

        in_order = list(itertools.chain(*rows(self.outcome(configuration.on_one_rank, PORTABLE))))
        ranks = configuration.dp
        at_once = self.flags(configuration)['micro_batch_size'] * ranks
        rounds = (in_order[start : start + at_once] for start in range(0, len(in_order), at_once))
        unpatched = [one_round[rank::ranks] for one_round in rounds for rank in range(ranks)]
        return any(batch not in unpatched for batch in rows(self.outcome(configuration, PORTABLE, *env.items())))

    def differences(self, configuration, env=None, kernels=PORTABLE):
        """Return each quantity's largest relative error, with the step or the tensor that has it.

        `env` and `kernels` apply only to this configuration's run, and not to the runs that it is compared with.
        """
        actual = self.outcome(configuration, kernels, *(env or {}).items())
        if 'error' in actual:
            return {'crash': (float('inf'), actual['error'])}
        one_rank = self.outcome(configuration.on_one_rank, PORTABLE)
        assert 'error' not in one_rank, one_rank['error']
        transformers = reference_history(self.job_flags(*configuration[:3]))
        if configuration.model == 'hybrid-mtp':  # transformers has no MTP head, and the first loss needs none
            transformers = {'loss': transformers['loss'][:1]}
        differences = {}
        for expected in ({name: one_rank[name] for name in QUANTITIES}, transformers):
            for quantity, values in expected.items():
                if isinstance(values, dict):
                    worst = worst_difference(actual[quantity], values)
                else:
                    steps = enumerate(zip(actual[quantity], values, strict=False), 1)
                    worst = max((abs(got / wanted - 1), f'step {step}') for step, (got, wanted) in steps)
                differences[quantity] = max(worst, differences.get(quantity, worst))
        return differences

    def faults(self, configuration, env=None, kernels=PORTABLE):
        """Return the differences that exceed TOLERANCE. An empty result means that the configuration is correct."""
        differences = self.differences(configuration, env, kernels)
        return {name: worst for name, worst in differences.items() if not worst[0] <= TOLERANCE}
