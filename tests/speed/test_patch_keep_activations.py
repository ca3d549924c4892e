"""Layers keep their activations within the budget, and the results are those of full recomputation."""

import json
import math
from functools import partial
from types import SimpleNamespace

import pytest

from swift_guard.run import kept_activations, report
from swift_guard.speed.keep_activations import budgets, graph, limits, peers, restarts
from swift_guard.speed.keep_activations.bounds import UpperBound
from tests.harness import datasets, faults
from tests.harness.fake_npu import ascend_path, on_npu
from tests.harness.nodes import launch
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.routers import bias_changes, model_with_router_biases
from tests.harness.training import BALANCED, BF16, FSDP, LEAN, ON_GPU, logged_steps, resume_flags, train, without
from tests.speed.kept_activations import (
    on_a_simulated_device,
    recompute_with_transformer_engine,
    route_everything_to_the_first_experts,
    watch_bytes,
    watch_layers,
)
from tests.telemetry.test_no_sync import count_reads

NAME = 'SWIFT_GUARD_KEEP_ACTIVATIONS'
AMPLE = {NAME: '1GiB'}
AUTO = {NAME: 'auto'}
FULL = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
PP = {'pipeline_model_parallel_size': 2}
VPP = {**PP, 'virtual_pipeline_model_parallel_size': 2}
EP = {'expert_model_parallel_size': 2}
TP = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}
LORA = {'tuner_type': 'lora'}
DROPOUT = {'megatron_extra_kwargs': json.dumps({'hidden_dropout': 0.1, 'attention_dropout': 0.1})}
KIB = 1 << 10


def budget_of(size):
    return {NAME: f'{size // KIB}KiB'}


def watched_by_rank(run):
    return run.job.succeeded().results


def assert_same_training(run, expected, rel=1e-6):
    """Compare every logged loss, including the auxiliary ones, and the gradient norm."""
    expected.job.succeeded()
    names = [name for name in logged_steps(expected.output_dir)[0] if name.endswith(('loss', 'grad_norm'))]
    for name in names:
        assert run.metric(name) == pytest.approx(expected.metric(name), rel=rel), name


@pytest.fixture(scope='module')
def recomputing(sft):
    """Return the flags of a job that recomputes its 4 layers, in 2 micro-batches per step."""
    return {**sft, **FULL, 'save_safetensors': False}


@pytest.fixture(scope='module')
def unpatched(recomputing, tmp_path_factory):
    return train(
        recomputing, tmp_path_factory.mktemp('unpatched'), watch_layers, env={**AUTO, **without('keep-activations')}
    )


@pytest.fixture(scope='module')
def mixed(recomputing, tmp_path_factory):
    """Return the flags of a job whose samples have very different lengths, with 4 micro-batches per rank and step."""
    rows = datasets.with_ragged_answers(datasets.chat_rows(128), longest=160)
    dataset = datasets.write_jsonl(tmp_path_factory.mktemp('mixed') / 'rows.jsonl', rows)
    return {**recomputing, 'dataset': dataset, 'global_batch_size': 8, 'train_iters': 4}


# What is recomputed, and the results.


def test_layers_that_fit_are_not_recomputed(recomputing, unpatched, tmp_path):
    run = train(recomputing, tmp_path, watch_layers, env=AUTO)
    assert watched_by_rank(unpatched)[0].recomputed == [8, 8, 8, 8, 8]
    assert watched_by_rank(run)[0].recomputed == [4, 0, 0, 0, 0]  # the first micro-batch is measured
    assert run.losses == unpatched.losses
    assert run.metric('grad_norm') == unpatched.metric('grad_norm')
    assert 'have saved 36 of 40 recomputations' in run.job.output


@pytest.mark.long
@pytest.mark.parametrize('method, layers, first_step', [('block', 1, 1), ('block', 9, 4), ('uniform', 3, 4)])
def test_never_more_is_recomputed_than_the_flags_ask(recomputing, unpatched, tmp_path, method, layers, first_step):
    flags = {**recomputing, 'recompute_method': method, 'recompute_num_layers': layers}
    run = train(flags, tmp_path, watch_layers, env=AMPLE)
    assert watched_by_rank(run)[0].recomputed == [first_step, 0, 0, 0, 0]
    assert_same_training(run, unpatched)


# A name -> the model, further flags, the number of ranks, and a budget in KiB in which only some layers fit.
LAYOUTS = {
    'ep': ('qwen3_moe', {**EP, 'moe_aux_loss_coeff': 0.1, 'moe_z_loss_coeff': 0.01}, 2, 1500),
    'pp-ep': ('qwen3_moe', {**PP, **EP, 'global_batch_size': 16}, 4, 1200),
    'tp-ep': ('qwen3_moe', {**TP, **EP}, 2, 900),
    'vpp': ('qwen3', VPP, 2, 1500),
    'cp': ('qwen3', {'context_parallel_size': 2}, 2, 900),
    'dp-overlap': ('qwen3', {'overlap_grad_reduce': True, 'overlap_param_gather': True}, 2, 1500),
    'lora-dropout': ('qwen3', {**LORA, **DROPOUT}, 1, 3000),
    'padded-moe': ('qwen3_moe', {'padding_free': False, 'moe_aux_loss_coeff': 0.1}, 1, 2000),
    'linear-attention-mtp': ('qwen3_5_moe', {'mtp_num_layers': 1}, 1, 12000),
}


@pytest.mark.long
@pytest.mark.parametrize('layout', LAYOUTS)
def test_the_budget_holds_and_the_results_stay(mixed, tiny, tmp_path, layout):
    family, changes, ranks, kibibytes = LAYOUTS[layout]
    flags = {**mixed, **tiny(family), **changes}
    setups = [watch_bytes]
    if 'expert_model_parallel_size' in changes:
        setups.append(partial(route_everything_to_the_first_experts, 3))
    expected = train(flags, tmp_path / 'unpatched', *setups, ranks=ranks)
    run = train(flags, tmp_path / 'patched', *setups, ranks=ranks, env=budget_of(kibibytes * KIB))

    assert_same_training(run, expected)
    for watched in watched_by_rank(run):
        assert sum(watched.kept) > 0
        assert watched.most_saved_bytes <= kibibytes * KIB
    first_rank = watched_by_rank(run)[0]
    assert sum(first_rank.recomputed[1:]) > 0  # so the budget was the limit
    assert first_rank.most_saved_bytes > kibibytes * KIB / 2


@pytest.mark.long
def test_the_count_exceeds_that_budget_with_a_larger_one(mixed, tiny, tmp_path):
    family, changes, ranks, kibibytes = LAYOUTS['pp-ep']
    run = train({**mixed, **tiny(family), **changes}, tmp_path, watch_bytes, ranks=ranks, env=AMPLE)
    assert watched_by_rank(run)[0].most_saved_bytes > kibibytes * KIB


@pytest.mark.long
def test_router_biases_get_the_same_update(recomputing, tmp_path):
    model = model_with_router_biases(tmp_path / 'model')
    flags = {**recomputing, **model, 'train_iters': 1, 'save_safetensors': True}
    expected = train(flags, tmp_path / 'unpatched')
    run = train(flags, tmp_path / 'patched', watch_layers, env=AMPLE)
    assert watched_by_rank(run)[0].kept == [2]
    assert min(bias_changes(flags, run)) > 0
    weights = 'model.safetensors'
    assert (run.checkpoint(1) / weights).read_bytes() == (expected.checkpoint(1) / weights).read_bytes()


@pytest.mark.long
def test_dpo_with_lora_and_the_other_speed_options(dpo, tmp_path):
    flags = {**dpo, **FULL, **LORA, **PP, 'global_batch_size': 8, 'split_dataset_ratio': 0.2, 'eval_steps': 2}
    expected = train(flags, tmp_path / 'unpatched', ranks=2, env={**BALANCED, **LEAN})
    run = train(flags, tmp_path / 'patched', watch_layers, ranks=2, env={**BALANCED, **LEAN, **AUTO})
    assert_same_training(run, expected)
    for watched in watched_by_rank(run):
        assert sum(watched.recomputed[1:]) == 0


@pytest.mark.long
def test_the_budget_holds_with_shared_prefixes(mixed, tmp_path):
    """Every second micro-batch has a common prefix of its own length, and in the others the first tokens differ."""
    rows = []
    for index in range(48):
        prefix = 'p' * (index // 2 % 2) * (2 + index // 2)
        rows.append({'messages': [{'role': 'assistant', 'content': (prefix + 'ab'[index % 2] * 100)[:100]}]})
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    flags = {**mixed, 'dataset': dataset, 'use_chat_template': False, 'loss_scale': 'all', 'train_iters': 6}
    env = {'SWIFT_GUARD_SHARE_PREFIX': '1', **budget_of(2500 * KIB)}
    run = train(flags, tmp_path / 'patched', watch_bytes, env=env)
    assert_same_training(run, train(flags, tmp_path / 'unpatched'), rel=1e-4)
    assert 'Common prefixes are computed once' in run.job.output
    assert 1250 * KIB < watched_by_rank(run)[0].most_saved_bytes <= 2500 * KIB
    assert sum(watched_by_rank(run)[0].recomputed[1:]) > 0


@pytest.mark.long
def test_a_model_with_images(vision_sft, tmp_path):
    flags = {**vision_sft, **FULL, 'freeze_vit': False, 'train_iters': 3}
    run = train(flags, tmp_path / 'patched', watch_layers, env=AMPLE)
    assert watched_by_rank(run)[0].recomputed == [4, 0, 0]
    assert_same_training(run, train(flags, tmp_path / 'unpatched'))


@pytest.mark.long
def test_a_resumed_job_continues_exactly(resumable, tmp_path):
    flags = {**resumable, **FULL, **DROPOUT}
    uninterrupted = train(flags, tmp_path / 'unpatched')
    first = train(flags, tmp_path / 'first', env=AMPLE)
    resumed = train(resume_flags(flags, first.checkpoint(2)), tmp_path / 'resumed', watch_layers, env=AMPLE)
    assert watched_by_rank(resumed)[0].recomputed == [4, 0, 0]
    assert resumed.losses == pytest.approx(uninterrupted.losses[2:], rel=1e-6)


# Other kernels and devices.


@pytest.mark.long
@pytest.mark.parametrize(
    'release, family, changes, ranks',
    [
        (NEW_TE, 'qwen3_moe', EP, 2),
        (NEW_TE, 'qwen3', {**FSDP, 'save_safetensors': True}, 2),
        (OLD_TE, 'qwen3', {**BF16, **LORA}, 1),
    ],
    ids=['unfused-attention-ep', 'fsdp', 'flash-attention-lora'],
)
def test_on_transformer_engine(mixed, tiny, backend, tmp_path, release, family, changes, ranks):
    flags = {**mixed, **tiny(family), **changes}
    kibibytes = 700 if flags['bf16'] else 3000
    expected = backend(release).train(flags, tmp_path / 'unpatched', ranks=ranks)
    env = budget_of(kibibytes * KIB)
    run = backend(release).train(flags, tmp_path / 'patched', watch_layers, ranks=ranks, env=env)
    assert_same_training(run, expected)
    for watched in watched_by_rank(run):
        assert sum(watched.kept) > 0
        assert sum(watched.recomputed[1:]) > 0


@pytest.mark.long
def test_with_the_checkpoint_function_of_fp8_jobs(mixed, backend, tmp_path):
    setups = (recompute_with_transformer_engine, watch_layers)
    expected = backend(NEW_TE).train(mixed, tmp_path / 'unpatched', *setups)
    run = backend(NEW_TE).train(mixed, tmp_path / 'patched', *setups, env=budget_of(3000 * KIB))
    assert_same_training(run, expected)
    assert sum(watched_by_rank(run)[0].kept) > 0
    assert sum(watched_by_rank(run)[0].recomputed[1:]) > 0


@pytest.mark.long
def test_expert_peers_agree_on_npus(mixed, tiny, tmp_path):
    flags = {**mixed, **tiny('qwen3_moe'), **EP, 'train_iters': 2}
    options = {'ranks': 2, 'import_path': ascend_path()}
    expected = train(flags, tmp_path / 'unpatched', **options)
    run = train(flags, tmp_path / 'patched', watch_layers, env=budget_of(1500 * KIB), **options)
    assert_same_training(run, expected)
    first, second = watched_by_rank(run)
    assert first.kept == second.kept
    assert 0 < first.kept[1] < 8


@pytest.mark.long
def test_on_an_npu_nothing_more_is_read_from_the_device(recomputing, tmp_path):
    flags = {**recomputing, 'train_iters': 4, 'padding_free': False}
    expected = train(flags, tmp_path / 'unpatched', count_reads, **on_npu())
    run = train(flags, tmp_path / 'patched', count_reads, **on_npu(budget_of(1200 * KIB)))
    assert_same_training(run, expected)
    assert expected.job.results != [0]
    assert run.job.results == expected.job.results
    assert 'have saved 0 of' not in run.job.output
    assert 'have saved' in run.job.output


@pytest.fixture(scope='module')
def long_sample_late(recomputing, tmp_path_factory):
    """Return the flags of a job whose samples are short, except those of step 4, which nearly reach --max_length."""
    rows = datasets.chat_rows(24)
    for row in rows[12:16]:
        row['messages'][0]['content'] = 'a'
        row['messages'][1]['content'] = 'z' * 220
    dataset = datasets.write_jsonl(tmp_path_factory.mktemp('late') / 'rows.jsonl', rows)
    return {**recomputing, 'dataset': dataset, 'train_iters': 6}


@pytest.mark.long
@pytest.mark.parametrize('changes, ranks', [({}, 1), (PP, 2)], ids=['one-rank', 'pp'])
def test_auto_leaves_room_for_a_longer_micro_batch(long_sample_late, tmp_path, changes, ranks):
    flags = {**long_sample_late, **changes}
    expected = train(flags, tmp_path / 'unpatched', partial(on_a_simulated_device, math.inf), ranks=ranks)
    total = int(1.25 * max(watched.peak_bytes for watched in watched_by_rank(expected)))
    device = partial(on_a_simulated_device, total)

    run = train(flags, tmp_path / 'auto', device, ranks=ranks, env=AUTO)
    assert_same_training(run, expected)
    for watched in watched_by_rank(run):
        assert watched.kept[0] == 0
        assert watched.peak_bytes <= (1 - budgets.DEVICE_MARGIN) * total
    last_rank = watched_by_rank(run)[-1]
    assert sum(last_rank.kept[1:3]) > 0
    assert last_rank.recomputed[3] > 0

    too_much = train(flags, tmp_path / 'too-much', device, ranks=ranks, env=AMPLE)
    assert 'CUDA out of memory' in too_much.job.output


@pytest.mark.long
def test_auto_keeps_everything_from_the_second_step_on_a_large_device(long_sample_late, tmp_path):
    run = train({**long_sample_late, **VPP}, tmp_path, partial(on_a_simulated_device, 1 << 30), ranks=2, env=AUTO)
    for watched in watched_by_rank(run):
        assert watched.recomputed == [4, 0, 0, 0, 0, 0]


@pytest.mark.accelerator
def test_on_a_gpu(mixed, tmp_path):
    expected = train(mixed, tmp_path / 'unpatched', env=ON_GPU)
    automatic = train(mixed, tmp_path / 'auto', watch_layers, env={**ON_GPU, **AUTO})
    assert_same_training(automatic, expected, rel=1e-4)
    assert watched_by_rank(automatic)[0].recomputed == [16, 0, 0, 0]

    limited = train(mixed, tmp_path / 'limited', watch_bytes, env={**ON_GPU, **budget_of(1500 * KIB)})
    assert_same_training(limited, expected, rel=1e-4)
    assert 0 < watched_by_rank(limited)[0].most_saved_bytes <= 1500 * KIB
    assert sum(watched_by_rank(limited)[0].recomputed[1:]) > 0


# Jobs in which nothing is kept.

HOOK_PLUGIN = """
from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map

class Hooking(MegatronCallback):
    def on_train_begin(self):
        for layer in self.trainer.unwrapped_models[0].decoder.layers:
            if layer.layer_number == 4:
                layer.mlp.register_forward_hook(lambda module, inputs, output: None)

megatron_callbacks_map['hooking'] = Hooking
"""


@pytest.mark.long
def test_a_hook_on_one_stage_turns_keeping_off_on_all_ranks(recomputing, tmp_path):
    plugin = tmp_path / 'hooking.py'
    plugin.write_text(HOOK_PLUGIN)
    flags = {**recomputing, **PP, 'train_iters': 2, 'external_plugins': plugin, 'callbacks': 'hooking'}
    run = train(flags, tmp_path / 'out', watch_layers, ranks=2, env=AMPLE)
    assert [watched.kept for watched in watched_by_rank(run)] == [[0, 0], [0, 0]]
    assert run.job.output.count(f'{NAME} has no effect: the code in {plugin}') == 1


@pytest.mark.parametrize(
    'changes, words',
    [
        ({'recompute_granularity': 'selective'}, '--recompute_granularity full'),
        ({'fp8': 'hybrid'}, '--fp8_recipe delayed'),
        ({'router_replay_mode': 'R2'}, '--router_replay_mode'),
        ({'moe_router_load_balancing_type': ['aux_loss', 'global_aux_loss']}, 'global_aux_loss'),
        ({'experimental_attention_variant': 'dsa'}, 'sparse attention'),
    ],
)
def test_the_reason_names_the_obstacle(changes, words):
    fields = {
        **FULL,
        'fp8': None,
        'fp8_recipe': 'delayed',
        'num_moe_experts': 8,
        'moe_router_load_balancing_type': 'aux_loss',
    }
    supported = SimpleNamespace(**fields)
    assert limits.obstacle(supported, supported) is None
    changed = SimpleNamespace(**{**fields, **changes})
    assert words in limits.obstacle(changed, changed)


# After an out-of-memory failure.


@pytest.mark.long
def test_the_diagnosis_names_the_setting_and_a_restart_spends_less(recomputing, tmp_path):
    flags = {**recomputing, 'add_version': True, 'train_iters': 3}
    env = budget_of(1600 * KIB)
    failed = train(flags, tmp_path, faults.in_step(2, faults.run_out_of_memory), env=env)
    assert f'kept activations in spare memory, because of {NAME}=1600KiB' in failed.job.output
    assert 'An automatic restart spends only 50%' in report.render_summary(report.newest(tmp_path)).replace('\n', ' ')

    restarted = train(flags, tmp_path, watch_bytes, env={**env, 'TORCHELASTIC_RESTART_COUNT': 1})
    assert 'this launch spends only 50%' in restarted.job.output
    assert 0 < watched_by_rank(restarted)[0].most_saved_bytes <= 800 * KIB


@pytest.mark.long
def test_resumes_spend_less_and_finally_nothing(resumable, tmp_path):
    flags = {**resumable, **FULL, 'add_version': True}
    env = {**budget_of(1600 * KIB), 'SWIFT_GUARD_RESUME': 'auto'}
    for next_launch in ('spends only 50%', 'spends only 25%', 'keeps no activations'):
        failed = train(flags, tmp_path, faults.in_step(4, faults.run_out_of_memory), env=env)
        assert f'An automatic restart {next_launch}' in failed.job.output

    resumed = train(flags, tmp_path, watch_layers, env=env)
    assert watched_by_rank(resumed)[0].kept == [0, 0, 0]
    assert f'{NAME} has no effect: 3 earlier launches ran out of memory' in resumed.job.output

    # The user's own launch has the entire budget.
    by_the_user = train(flags, tmp_path, watch_bytes, env=budget_of(1600 * KIB))
    assert watched_by_rank(by_the_user)[0].most_saved_bytes > 800 * KIB


@pytest.mark.long
def test_torchrun_restarts_the_job_with_half_the_budget(recomputing, tmp_path):
    flags = {**recomputing, 'add_version': True, 'output_dir': tmp_path / 'out'}
    env = {**AUTO, 'FAULT': 'out-of-memory,2,1', 'FAULT_DONE': tmp_path / 'done', 'PET_MAX_RESTARTS': 1}
    output = launch(flags, env, ranks=2).wait().succeeded().output
    assert output.count('this launch spends only 50%') == 1


def failure(error, device='cuda', **changes):
    """Return the report of a launch whose budget had been reduced once."""
    stored = {**kept_activations.Spending('auto', 'SWIFT_GUARD_FAST=1', 1).as_json(), **changes}
    cause = {'rank': 0, 'error': error, 'stack': '', 'kept_activations': stored}
    findings = {'kind': 'failure', 'verdict': f'Rank 0 failed: {error}', 'cause': cause, 'others': [], 'device': device}
    return report.with_metadata(findings, 0, conclusive=True)


@pytest.mark.parametrize(
    'stored, reductions',
    [
        (failure('NPU out of memory', 'npu'), 2),
        (failure("NCCL WARN Cuda failure 2 'out of memory'"), 2),
        (failure('the host ran out of memory', 'cpu'), 2),
        (failure('the host ran out of memory'), 1),
        (failure('a made-up fault'), 1),
        (failure('CUDA out of memory', value='20GiB'), 0),
        (failure('CUDA out of memory', format_version=2), 0),
        (failure('CUDA out of memory', reductions='many'), 0),
    ],
)
def test_only_a_lack_of_the_spent_memory_reduces_the_budget(monkeypatch, tmp_path, stored, reductions):
    monkeypatch.setenv(NAME, 'auto')
    report.save(stored, tmp_path / 'v0-20260101-120000')
    assert restarts.reductions_after_failures(tmp_path / 'v1-20260101-130000') == reductions


def test_the_advice_names_the_variable_that_the_user_has_set():
    advice = report.render(failure('CUDA out of memory'))
    assert f'because of SWIFT_GUARD_FAST=1. First set {NAME}' in advice
    assert NAME not in report.render(failure('a made-up fault'))


def test_a_damaged_report_does_not_stop_the_job(tmp_path):
    (tmp_path / report.FOLDER).mkdir()
    (tmp_path / report.FOLDER / '20260101-120000-failure-0.json').write_text(json.dumps({'cause': 1}))
    assert restarts.reductions_after_failures(tmp_path) == 0


# The parts.


def test_a_bound_is_never_below_the_truth_and_tightens():
    def sizes(tokens):
        return [tokens, tokens**2]

    def truth(tokens):
        return 5000 + 100 * tokens + 0.5 * tokens**2

    bound = UpperBound()
    assert bound.at(sizes(1)) == math.inf
    bound.add(sizes(100), truth(100))
    for tokens in (1, 50, 100, 101, 4000):
        assert bound.at(sizes(tokens)) >= truth(tokens)
    assert not bound.is_tight_at(sizes(400))

    bound.add(sizes(390), truth(390))
    assert bound.is_tight_at(sizes(400))
    assert truth(400) <= bound.at(sizes(400)) <= 1.1 * truth(400)


@pytest.mark.parametrize('older_torch', [False, True])
def test_the_graph_shows_each_saved_storage_once(monkeypatch, older_torch):
    import torch

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            ctx.save_for_backward(values[:1], None, torch.empty(7))
            return values.clone()

    if older_torch:
        monkeypatch.setattr(graph, '_shows_its_data', lambda packed: False)
    start = torch.ones(100, requires_grad=True).sin()  # what `sin` saves lies before the start
    result = Gather.apply(start * start)[torch.tensor([1, 2])]
    saved = graph.saved_between(graph.nodes_of([start]), graph.nodes_of([result]))
    assert sorted(saved.values()) == [2 * 8, 7 * 4, 100 * 4, 100 * 4]


def test_ranks_that_are_linked_through_others_agree_too():
    # Tensor parallelism links 0 with 1 and 2 with 3. Expert parallelism links 1 with 2.
    partners = [[0, 1], [0, 1, 2], [1, 2, 3], [2, 3], [4]]
    assert peers.connected_groups(partners) == [[0, 1, 2, 3], [4]]
