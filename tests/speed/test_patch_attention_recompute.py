"""Flash attention runs once per layer, with the same gradients and no more memory. Other cases are left alone."""

import weakref
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from swift_guard.common import run_state
from swift_guard.common.prefixes import TokenMap
from swift_guard.speed import attention_memory, patch_attention_recompute
from tests.harness import latent_attention, long
from tests.harness.backends import PORTABLE
from tests.harness.exactness import record_gradients
from tests.harness.fake_npu import on_npu
from tests.harness.ranks import in_process
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.training import train, without

LAYERS = 4
OFF = without('attention-recompute')
LORA = {'tuner_type': 'lora', 'merge_lora': False}


def save_like_flash_attention():
    """Make the fake flash kernels hold what the real ones do: also their output, and one number per token and head."""
    import torch
    from transformer_engine.pytorch.attention.dot_product_attention import backends

    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output):
            ctx.save_for_backward(output, torch.empty(output.shape[:-1], dtype=torch.float32))
            return output.view_as(output)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def holding(kernel, *args, **kwargs):
        return Holding.apply(kernel(*args, **kwargs))

    for name in ('flash_attn_func', 'flash_attn_varlen_func', 'flash_attn_func_v3', 'flash_attn_varlen_func_v3'):
        setattr(backends, name, partial(holding, getattr(backends, name)))


def watch():
    """The rank's result has, per step: the gradients, the recomputed calls, and the peak of the saved tensors."""
    import torch
    from megatron.core.transformer.attention import Attention
    from megatron.core.transformer.transformer_block import TransformerBlock

    gradients = record_gradients()
    recomputed = {}
    peak = {}
    storages = weakref.WeakSet()
    create_block = TransformerBlock.__init__

    def count_call(module, inputs):
        is_in_backward_pass = torch._C._current_graph_task_id() != -1
        recomputed[len(gradients)] = recomputed.get(len(gradients), 0) + is_in_backward_pass

    def note_storage(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            storages.add(tensor.untyped_storage())
        return tensor.detach()

    def run_measured(forward, *args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(note_storage, lambda tensor: tensor):
            output = forward(*args, **kwargs)
        held = sum(storage.nbytes() for storage in storages)
        peak[len(gradients)] = max(peak.get(len(gradients), 0), held)
        return output

    def create_measured_block(self, *args, **kwargs):
        create_block(self, *args, **kwargs)
        self.forward = partial(run_measured, self.forward)
        for module in self.modules():
            if isinstance(module, Attention):
                module.core_attention.register_forward_pre_hook(count_call)

    TransformerBlock.__init__ = create_measured_block
    return lambda: SimpleNamespace(gradients=gradients, recomputed=[*recomputed.values()], peak=[*peak.values()])


@pytest.fixture
def job(flash_sft):
    """Return the flags of two steps with one micro-batch each. The first step is the trial."""
    return {**flash_sft, 'train_iters': 2, 'global_batch_size': 2, 'save_safetensors': False}


def off_and_on(run, flags, folder, *setups, env=None, **options):
    """Run the job without and with the patch, assert that the gradients are equal, and return both ranks' results."""
    results = []
    for name, variables in (('unpatched', OFF), ('patched', {})):
        finished = run(flags, folder / name, watch, *setups, env={**(env or {}), **variables}, **options)
        results.append(finished.job.succeeded().results[0])
    unpatched, patched = results
    print(f'Saved bytes per step: {unpatched.peak} unpatched, {patched.peak} patched. Recomputed: {patched.recomputed}')
    assert len(set(unpatched.gradients)) == flags['train_iters']
    assert patched.gradients == unpatched.gradients
    return unpatched, patched


@pytest.mark.parametrize(
    'te, family, flags',
    [
        (NEW_TE, 'qwen3', {}),
        long(OLD_TE, 'llama', {}, id='old-te'),
        long(NEW_TE, 'qwen3', LORA, id='lora'),
        long(NEW_TE, 'qwen3', {'padding_free': False}, id='padded'),
    ],
)
def test_flash_attention_runs_once_with_no_more_memory(job, tiny, backend, tmp_path, te, family, flags):
    flags = {**job, **tiny(family), **flags}
    unpatched, patched = off_and_on(backend(te).train, flags, tmp_path, save_like_flash_attention)
    assert unpatched.recomputed == [LAYERS, LAYERS]
    assert patched.recomputed == [LAYERS, 0]
    assert patched.peak[0] <= unpatched.peak[0]
    assert patched.peak[1] < unpatched.peak[1]


@pytest.mark.long
def test_gated_attention_runs_once(job, vision_sft, tiny, backend, tmp_path):
    flags = {**job, **tiny('qwen3_5'), 'external_plugins': vision_sft['external_plugins']}
    unpatched, patched = off_and_on(backend(NEW_TE).train, flags, tmp_path, save_like_flash_attention)
    assert unpatched.recomputed == [2, 2]
    assert patched.recomputed == [2, 0]
    assert patched.peak[1] < unpatched.peak[1]


@pytest.mark.long
def test_dpo_with_tensor_and_pipeline_parallelism(job, dpo, backend, tmp_path):
    layout = {'tensor_model_parallel_size': 2, 'sequence_parallel': True, 'pipeline_model_parallel_size': 2}
    flags = {**job, **layout, 'rlhf_type': 'dpo', 'dataset': dpo['dataset'], 'micro_batch_size': 1}
    unpatched, patched = off_and_on(backend(NEW_TE).train, flags, tmp_path, save_like_flash_attention, ranks=4)
    assert unpatched.recomputed == [4, 4]
    assert patched.recomputed == [4, 0]
    assert patched.peak[1] < unpatched.peak[1]


@pytest.mark.long
def test_latent_attention_needs_more_memory_and_stays_within_the_setting(job, backend, tmp_path):
    flags = {**job, **in_process(latent_attention.build, tmp_path / 'model'), 'train_iters': 3}
    run = backend(NEW_TE).train
    unpatched, patched = off_and_on(run, flags, tmp_path, save_like_flash_attention)
    assert patched.recomputed == [2, 2, 2]
    assert patched.peak == unpatched.peak

    def allow(size):
        env = {'SWIFT_GUARD_KEEP_ACTIVATIONS': size}
        return run(flags, tmp_path / size, watch, save_like_flash_attention, env=env).job.succeeded().results[0]

    ample = allow('1GiB')
    assert ample.gradients == unpatched.gradients
    assert ample.recomputed == [2, 0, 0]
    extra = ample.peak[1] - unpatched.peak[1]
    assert extra > 0

    kibibytes = int(0.9 * extra / 1024)
    tight = allow(f'{kibibytes}KiB')
    assert tight.recomputed[1] == 1
    assert tight.peak[1] - unpatched.peak[1] <= kibibytes * 1024


@pytest.mark.long
@pytest.mark.parametrize('kernels', [PORTABLE, 'npu'])
def test_the_portable_kernels_are_still_recomputed(job, tmp_path, kernels):
    options = on_npu() if kernels == 'npu' else {}
    unpatched, patched = off_and_on(train, job, tmp_path, **options)
    assert patched.recomputed == [LAYERS, LAYERS]
    assert patched.peak == unpatched.peak

    kept = train({**job, 'recompute_granularity': 'none'}, tmp_path / 'kept', watch, **options)
    kept_peak = kept.job.succeeded().results[0].peak
    print(f'Without recomputation: {kept_peak}')
    assert kept_peak[1] > unpatched.peak[1]


@pytest.mark.long
def test_on_mindspeed_the_setting_allows_the_memory(job, mindspeed, tmp_path):
    job = {**job, 'gradient_accumulation_fusion': False}  # that kernel is not simulated
    options = {'import_path': mindspeed, 'timeout': 600}
    env = {'SWIFT_GUARD_KEEP_ACTIVATIONS': '1GiB'}
    unpatched, patched = off_and_on(train, job, tmp_path, env=env, **options)
    assert unpatched.recomputed == [LAYERS, LAYERS]
    assert patched.recomputed == [LAYERS, 0]

    by_default = train(job, tmp_path / 'default', watch, **options).job.succeeded().results[0]
    assert by_default.recomputed == [LAYERS, LAYERS]


@pytest.mark.accelerator
@pytest.mark.skipif(not find_spec('transformer_engine'), reason='Transformer Engine is not installed')
def test_on_a_gpu_the_real_kernel_runs_once_with_no_more_memory(job, tmp_path):
    env = {'SWIFT_GUARD_DEVICE': 'auto', 'NVTE_ALLOW_NONDETERMINISTIC_ALGO': 0}
    unpatched, patched = off_and_on(train, job, tmp_path, env=env)
    assert patched.recomputed == [LAYERS, 0]
    assert patched.peak[1] <= unpatched.peak[1]


def flash_layer(**options):
    """Return the parts of a layer on Transformer Engine that decide whether its kernel is known."""
    core = type('Core', (), {'__module__': 'megatron.core.extensions.transformer_engine', 'flash_attention': None})
    config = SimpleNamespace(**{'context_parallel_size': 1, **options})
    return SimpleNamespace(config=config, core_attention=core())


@pytest.fixture
def only_flash(monkeypatch):
    monkeypatch.setenv('NVTE_FUSED_ATTN', '0')
    monkeypatch.setenv('NVTE_UNFUSED_ATTN', '0')


@pytest.mark.parametrize(
    'options',
    [
        {'context_parallel_size': 2},
        {'attention_dropout': 0.1},
        {'softmax_type': 'learnable'},
        {'fp8_dot_product_attention': True},
    ],
)
def test_options_that_change_the_kernel_keep_the_recomputation(only_flash, options):
    assert attention_memory.statistics_bytes(flash_layer()) == 4
    assert attention_memory.statistics_bytes(flash_layer(**options)) is None


@pytest.mark.parametrize('variable', ['NVTE_FUSED_ATTN', 'NVTE_UNFUSED_ATTN'])
def test_a_possible_fallback_keeps_the_recomputation(only_flash, monkeypatch, variable):
    monkeypatch.setenv(variable, '1')
    assert attention_memory.statistics_bytes(flash_layer()) is None


def test_a_plugin_in_the_attention_keeps_the_recomputation(only_flash):
    layer = flash_layer()
    layer.core_attention.forward = lambda *inputs: None
    assert attention_memory.statistics_bytes(layer) is None


def conclude_trials():
    """Return the bytes per token that a trial finds, without and with another holder of the projection's output."""
    import torch

    found = []
    for is_held_elsewhere in (False, True):
        projection = torch.zeros(5, 3, 8)
        finding = attention_memory.Finding()
        trial = attention_memory.Trial(finding, projection.split(1, dim=1))
        if not is_held_elsewhere:
            del projection
        assert finding.awaits_trial()
        trial.conclude(None)
        del trial
        assert not finding.awaits_trial()
        found.append(finding.recomputation_bytes)
    return found


def test_a_trial_counts_only_the_memory_that_nothing_else_holds():
    assert in_process(conclude_trials) == [3 * 8 * 4, 0]


def test_spare_memory_returns_after_the_backward_pass_or_with_the_graph():
    spare = attention_memory.SpareMemory()
    first = spare.reserve(60, limit=100)
    assert spare.reserve(60, limit=100) is None
    first.release(None)
    second = spare.reserve(60, limit=100)
    assert second is not None
    del second
    assert spare.reserve(100, limit=100) is not None


def count_kernel_tokens():
    import torch

    packed = SimpleNamespace(cu_seqlens_q=torch.tensor([0, 4, 6]))
    query = torch.zeros(6, 2, 8)
    unshared = patch_attention_recompute._tokens_in_the_kernel(query, packed)
    run_state.note_on(packed.cu_seqlens_q).shared_prefixes = TokenMap(range(9), range(6), [0, 4, 6])
    return unshared, patch_attention_recompute._tokens_in_the_kernel(query, packed)


def test_with_shared_prefixes_all_packed_tokens_are_counted():
    assert in_process(count_kernel_tokens) == (6, 9)
