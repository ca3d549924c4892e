"""A step whose gradient is not finite changes nothing, and its rows are reported."""

import json
import math

import pytest

from swift_guard.run import report
from tests.harness import datasets, long
from tests.harness.probes import count_as_upstream
from tests.harness.training import BALANCED, OFFLOAD, resume_flags, train, without

POISON = '#'
LINE = 7  # of the poisoned row in the dataset file
SKIP = {'SWIFT_GUARD_SKIP_NON_FINITE': 1}


@pytest.fixture(scope='module')
def poisoned(resumable, tmp_path_factory):
    """Return the flags of a job whose poisoned row comes in step 2, and one epoch later in step 5."""
    rows = datasets.chat_rows(12)
    rows[LINE - 1]['messages'][0]['content'] += POISON
    dataset = datasets.write_jsonl(tmp_path_factory.mktemp('poisoned') / 'rows.jsonl', rows)
    return {**resumable, 'dataset': dataset, 'micro_batch_size': 1, 'train_iters': 4}


def poison():
    """Make the POISON token produce a NaN. The rank returns each step's digests of its weights and optimizer state."""
    import hashlib

    import torch
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding as Embedding
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    embed = Embedding.forward
    step = Trainer.run_train_step
    digests = []
    token = ord(POISON) - ord('!')
    Embedding.forward = lambda self, input_ids, **kwargs: (
        embed(self, input_ids, **kwargs) * (math.nan if (input_ids == token).any() else 1)
    )

    def digest(tensors):
        tensors = [tensor.detach().float() for tensor in tensors if torch.is_tensor(tensor)]
        assert all(tensor.isfinite().all() for tensor in tensors)
        return hashlib.sha256(b''.join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()

    def step_and_record(self, *args):
        more = step(self, *args)
        states = []
        for optimizer in self.optimizer.chained_optimizers:
            for state in optimizer.optimizer.state.values():
                states += state.values()
        weights = []
        for model in self.unwrapped_models:
            weights += model.state_dict().values()
        digests.append((digest(weights), digest(states), self.opt_param_scheduler.num_steps))
        return more

    count_as_upstream(__file__)
    Trainer.run_train_step = step_and_record
    return lambda: digests


def skipped(run):
    lines = (run.output_dir / 'swift_guard_skipped_steps.jsonl').read_text().splitlines()
    return [json.loads(line) for line in lines]


def assert_only_step_2_changed_nothing(run):
    for digests in run.job.succeeded().results:
        assert digests[0] == digests[1]
        assert len(set(digests)) == 3
    (step,) = skipped(run)
    assert step['step'] == 2
    assert sorted(row['line'] for row in step['rows']) == [5, 6, 7, 8]
    assert LINE in [row['line'] for row in step['rows'] if row['suspect']]


def test_a_poisoned_row_is_skipped_and_named_and_a_resume_keeps_the_count(poisoned, tmp_path):
    unpatched = train(poisoned, tmp_path / 'unpatched', poison, ranks=2, env={**SKIP, **without('skip-non-finite')})
    assert 'The gradient is not finite in step 2' in unpatched.job.output

    run = train(poisoned, tmp_path / 'patched', poison, ranks=2, env=SKIP)
    assert_only_step_2_changed_nothing(run)
    assert len({digests[-1][0] for digests in run.job.results}) == 1
    assert f'forward pass of:\n  {poisoned["dataset"]}, line {LINE}\nAll' in run.job.output

    longer = {**resume_flags(poisoned, run.checkpoint(4)), 'train_iters': 6}
    train(longer, tmp_path / 'resumed', poison, ranks=2, env=SKIP)
    diagnosis = report.newest(tmp_path / 'resumed')['verdict']
    assert 'not finite in step 5' in diagnosis
    assert 'SWIFT_GUARD_SKIP_NON_FINITE=1 allows no more' in diagnosis


BIASED = {
    'moe_router_enable_expert_bias': True,
    'moe_router_score_function': 'sigmoid',
    'moe_router_bias_update_rate': 0.1,
}


@pytest.mark.parametrize(
    'family, changes, ranks, env',
    [
        long('llama', {'tensor_model_parallel_size': 2, 'pipeline_model_parallel_size': 2}, 8, {}),
        long('qwen3', {'use_distributed_optimizer': False, 'clip_grad': 0}, 2, BALANCED),
        long('qwen3', {**OFFLOAD, 'torch_dtype': 'bfloat16', 'bf16': True}, 2, {}),
        long(
            'qwen3',
            {
                'tuner_type': 'lora',
                'merge_lora': False,
                'pipeline_model_parallel_size': 2,
                'virtual_pipeline_model_parallel_size': 2,
            },
            4,
            {},
        ),
        long('qwen3_moe', {'expert_model_parallel_size': 2, 'use_distributed_optimizer': False}, 2, {}),
    ],
    ids=str,
)
def test_other_layouts(poisoned, tiny, tmp_path, family, changes, ranks, env):
    run = train({**poisoned, **tiny(family), **changes}, tmp_path, poison, ranks=ranks, env={**SKIP, **env})
    assert_only_step_2_changed_nothing(run)
    replicas = 1 if family == 'qwen3_moe' else 2
    assert len({digests[-1][0] for digests in run.job.results}) == ranks // replicas


def start_without_a_stored_bias():
    from mcore_bridge.bridge import GPTBridge

    original = GPTBridge._set_state_dict
    GPTBridge._set_state_dict = lambda *args, **kwargs: args[2] == 'router.expert_bias' or original(*args, **kwargs)


@pytest.mark.long
def test_a_pack_names_its_rows_and_a_router_keeps_its_bias(poisoned, tiny, tmp_path):
    flags = {**poisoned, **tiny('qwen3_moe'), 'megatron_extra_kwargs': json.dumps(BIASED), 'global_batch_size': 1}
    flags.update(packing=True, packing_strategy='sequential', train_iters=3)
    run = train(flags, tmp_path, poison, start_without_a_stored_bias, env=SKIP)
    (digests,) = run.job.succeeded().results
    (step,) = skipped(run)
    assert digests[step['step'] - 1] == digests[step['step'] - 2]
    assert LINE in [row['line'] for row in step['rows']]


@pytest.mark.long
def test_a_job_that_fails_at_the_same_step_again_says_so(poisoned, tmp_path):
    flags = {**poisoned, 'save_steps': 1}
    env = {'SWIFT_GUARD_RESUME': 'auto'}
    first, second = (train(flags, tmp_path, poison, env=env).job.output for _ in range(2))
    assert 'in each of its last' not in first
    assert 'The job has failed at step 2 in each of its last 2 launches' in second
    assert 'SWIFT_GUARD_SKIP_NON_FINITE=N' in second
    assert train(flags, tmp_path, poison, env={**env, **SKIP}).job.exit_codes == [0]


@pytest.mark.parametrize('disabled', ['watchdog', long('fp16-overflow')])
def test_it_skips_and_names_the_row_with_another_patch_disabled(poisoned, tmp_path, disabled):
    assert_only_step_2_changed_nothing(train(poisoned, tmp_path, poison, env={**SKIP, **without(disabled)}))
