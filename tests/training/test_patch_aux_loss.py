"""A MoE model's auxiliary losses get a warning, or on request have their stated strength in every layout."""

from functools import cache

import pytest

from swift_guard.patching import Versions
from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.checking import report
from tests.harness.routers import ONE_PLAIN_STEP, gradients
from tests.harness.tensors import worst_difference
from tests.harness.training import LEAN, train, without

APPLY = {'SWIFT_GUARD_AUX_LOSS': 'apply'}
TP = {'tensor_model_parallel_size': 2, 'expert_model_parallel_size': 2, 'sequence_parallel': True}
CP = {'context_parallel_size': 2}
PP = {'pipeline_model_parallel_size': 2, 'virtual_pipeline_model_parallel_size': 2}
RECOMPUTED = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
PER_MICRO_BATCH = {'calculate_per_token_loss': False}
# Later releases no longer divide these losses by the TP and CP sizes, but still have the other faults.
DIVIDES_BY_SHARDS = Versions('megatron-core', below='0.19').match()
# The coefficients are so large that the cross-entropy, whose weights differ between the two modes, does not show.
LOSSES = {
    'aux-and-z': {'moe_aux_loss_coeff': 1e6, 'moe_z_loss_coeff': 1e5},
    # Replicas take turns in drawing samples, so only micro-batches of one sample are the same as on one rank.
    'single-samples': {'moe_aux_loss_coeff': 1e6, 'moe_z_loss_coeff': 1e5, 'micro_batch_size': 1},
    'padded': {
        'moe_router_load_balancing_type': ['aux_loss', 'seq_aux_loss'],
        'moe_aux_loss_coeff': [1e6, 1e6],
        'moe_z_loss_coeff': 1e5,
        'padding_free': False,
    },
    # This loss is defined over all replicas, so one rank must see the four samples in one micro-batch.
    'global': {'moe_router_load_balancing_type': 'global_aux_loss', 'moe_aux_loss_coeff': 1e6, 'micro_batch_size': 4},
}
# These weights come after the last router, so their gradient is only the cross-entropy's.
AFTER_ROUTERS = ('model.layers.3.mlp.experts', 'model.norm', 'lm_head')


@pytest.fixture(scope='module')
def moe(sft, tiny):
    return {**sft, **tiny('qwen3_moe'), **ONE_PLAIN_STEP}


@pytest.fixture(scope='module')
def error_of(moe, tmp_path_factory):
    """Return a function that compares a run's gradient with the right one.

    Unpatched ms-swift is right on one rank without a per-token loss, where it takes a plain mean over micro-batches.
    """

    @cache
    def expected(losses):
        flags = {**moe, **LOSSES[losses], **PER_MICRO_BATCH}
        run = train(flags, tmp_path_factory.mktemp('one-rank'), env=without('aux-loss'))
        assert 'aux-loss' not in flagged(run)
        return {name: gradient for name, gradient in gradients(moe, run).items() if not name.startswith(AFTER_ROUTERS)}

    return lambda run, losses: worst_difference(gradients(moe, run), expected(losses))[0]


def test_tensor_parallelism_is_warned_of_and_fixed_on_request(moe, error_of, tmp_path):
    flags = {**moe, **LOSSES['aux-and-z'], **TP}
    warned = train(flags, tmp_path / 'warned', ranks=2)
    assert error_of(warned, 'aux-and-z') > 0.1
    assert '--moe_aux_loss_coeff 1e+06 is not the true strength' in warned.job.output
    assert '--moe_z_loss_coeff 100000 is not the true strength' in warned.job.output
    assert ('divides that loss by 2 (TP 2)' in warned.job.output) == DIVIDES_BY_SHARDS
    assert 'aux-loss' in flagged(warned)

    applied = train(flags, tmp_path / 'applied', ranks=2, env=APPLY)
    assert error_of(applied, 'aux-and-z') < 1e-4
    assert 'is not the true strength' not in applied.job.output
    assert 'aux-loss' not in flagged(applied)


@pytest.mark.long
def test_without_the_setting_the_result_is_that_of_unpatched_ms_swift(moe, tmp_path):
    flags = {**moe, **LOSSES['aux-and-z'], **TP}
    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=APPLY | without('aux-loss'))
    warned = train(flags, tmp_path / 'warned', ranks=2)
    assert warned.metric('grad_norm') == unpatched.metric('grad_norm')


@pytest.mark.parametrize(
    'losses, layout, ranks',
    [
        long('aux-and-z', {}, 1, id='one-rank'),
        long('single-samples', {}, 2, id='dp'),
        long('aux-and-z', CP, 2, id='cp'),
        long('aux-and-z', TP | CP | PER_MICRO_BATCH, 4, id='tp-cp-per-micro-batch'),
        long('aux-and-z', PP | RECOMPUTED, 2, id='virtual-stages-recomputed'),
        long('padded', TP, 2, id='padded-tp'),
        long('padded', CP | PER_MICRO_BATCH, 2, id='padded-cp-per-micro-batch'),
        long('global', {'micro_batch_size': 2}, 2, id='global-dp'),
        long('global', {'micro_batch_size': 2} | PER_MICRO_BATCH, 2, id='global-dp-per-micro-batch'),
    ],
)
def test_every_layout_has_the_same_gradient(moe, error_of, tmp_path, losses, layout, ranks):
    flags = {**moe, **LOSSES[losses], **layout}
    unpatched_error = error_of(train(flags, tmp_path / 'off', ranks=ranks, env=APPLY | without('aux-loss')), losses)
    patched_error = error_of(train(flags, tmp_path / 'on', ranks=ranks, env=APPLY), losses)
    assert unpatched_error > 1e-2
    assert patched_error < 1e-4
    assert 'aux-loss' in flagged(tmp_path / 'off')
    assert 'aux-loss' not in flagged(tmp_path / 'on')


@pytest.mark.long
def test_the_setting_works_with_chunked_cross_entropy(moe, error_of, tmp_path):
    run = train({**moe, **LOSSES['aux-and-z']}, tmp_path, env=APPLY | LEAN)
    assert error_of(run, 'aux-and-z') < 1e-4
    assert 'has no effect' not in run.job.output


@pytest.mark.long
def test_dpo_of_a_multimodal_model(dpo, tiny, tmp_path):
    flags = {**dpo, **tiny('qwen3_5_moe'), **LOSSES['aux-and-z'], 'train_iters': 1, 'save_safetensors': False}
    expected = train(flags, tmp_path / 'one-rank', env=without('aux-loss')).metric('grad_norm')
    patched = train({**flags, **TP}, tmp_path / 'tp', ranks=2, env=APPLY)
    assert patched.metric('grad_norm') == pytest.approx(expected, rel=1e-4)


def watch_rows_of_forward_passes():
    """Return a function that gives the rows to which `nan-origin` has attributed each forward pass."""
    from swift.megatron.trainers.trainer import MegatronTrainer

    from swift_guard.common import run_state

    trainers = []
    setup_training = MegatronTrainer.setup_training

    def remember(self, *args):
        trainers.append(self)
        return setup_training(self, *args)

    MegatronTrainer.setup_training = remember
    return lambda: [micro_batch.rows for micro_batch in run_state.of(trainers[0]).trail.micro_batches()]


@pytest.mark.long
def test_a_nan_report_would_name_the_right_rows_although_they_are_loaded_ahead(moe, tmp_path):
    run = train({**moe, **LOSSES['aux-and-z']}, tmp_path, watch_rows_of_forward_passes, env=APPLY)
    assert run.job.succeeded().results[0] == [[0, 1], [2, 3]]


@pytest.mark.long
@pytest.mark.parametrize('env, is_warned', [({}, True), (APPLY, False)], ids=['default', 'applied'])
def test_plan_warns(moe, env, is_warned):
    result = report('plan', {**moe, **TP, **CP, 'moe_aux_loss_coeff': 1e-3}, ranks=4, env=env)
    assert result['ok']
    assert ('divides that loss by 4 (TP 2 x CP 2)' in str(result)) == (is_warned and DIVIDES_BY_SHARDS)
    assert ('Set SWIFT_GUARD_AUX_LOSS=apply' in str(result)) == is_warned
