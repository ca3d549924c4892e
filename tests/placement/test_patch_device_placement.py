"""device-placement: the trainers run on a simulated `npu:3`, where any call of CUDA raises."""

import ast
import contextlib
import re
from importlib import metadata
from pathlib import Path

import pytest

from swift_guard.patching import events
from swift_guard.placement.patch_device_placement import MODULES, MOVERS, TEACHER_LOADERS
from swift_guard.placement.redirect import FACTORIES
from tests.harness.fake_npu import on_npu
from tests.harness.ranks import in_process
from tests.harness.reference import assert_matches, reference_history
from tests.harness.releases import where_known
from tests.harness.training import RESUMABLE, train, without


def test_dpo_trains_on_npu_3_without_calling_cuda(dpo, tmp_path):
    flags = {**dpo, 'train_iters': 2}
    unpatched = train(flags, tmp_path / 'unpatched', **on_npu(without('device-placement')))
    assert 'CUDA was called from swift.megatron' in unpatched.job.errors[0]
    patched = train(flags, tmp_path / 'patched', **on_npu())
    assert_matches(patched, reference_history(flags))
    assert patched.record['device'] == 'npu'


def test_sft_evaluates_saves_and_resumes_on_npu_3(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': 2, 'save_steps': 1, 'val_dataset': f'{sft["dataset"]}#4'}
    flags.update(where_known(nccl_comm_warmup=True), enable_channel_loss=True, save_safetensors=False)
    uninterrupted = train(flags, tmp_path / 'uninterrupted', **on_npu())
    assert uninterrupted.losses == pytest.approx(reference_history(sft)['loss'][:2], rel=1e-4)
    resumed = train(
        {**flags, 'mcore_model': uninterrupted.checkpoint(1), 'finetune': False}, tmp_path / 'next', **on_npu()
    )
    assert resumed.losses == uninterrupted.losses[1:]


def device_given_to_a_batch():
    from types import SimpleNamespace

    import torch
    from swift.megatron.trainers import utils

    torch.npu.set_device(3)
    given = []
    move = torch.Tensor.to
    torch.Tensor.to = lambda self, device, **options: given.append(device) or move(self, device, **options)
    args = SimpleNamespace(task_type='causal_lm', pipeline_model_parallel_size=1)
    with contextlib.suppress(AssertionError, RuntimeError):  # where 'cuda' is asked for
        utils.get_batch_on_this_pp_rank(args, {'labels': torch.ones(1, 2)})
    return given


def test_a_batch_is_moved_to_a_full_device_and_not_a_bare_index():
    assert in_process(device_given_to_a_batch, **on_npu(without('device-placement'))) in ([3], ['cuda'])
    assert in_process(device_given_to_a_batch, **on_npu()) == ['npu:3']


# (module, function) -> why its mention of CUDA needs no handling, or how it is handled.
LISTED = {
    ('pipelines.train.rlhf', '_prepare_vllm_client'): 'vLLM takes a bare index',
    ('utils.router_replay_utils', ''): 'the remembered index is replaced after import',
    ('utils.convert_utils', '_test_params_sum'): 'called only by test_convert_precision',
}


def cuda_uses(node, function='', factory_arguments=()):
    """(function, kind): `name` if replacing a name in the module covers it, `method` if not."""
    if isinstance(node, ast.FunctionDef) and not function:
        function = node.name
    if isinstance(node, ast.Attribute) and node.attr in ('cuda', 'is_cuda'):
        yield function, 'name' if ast.unparse(node) == 'torch.cuda' else 'method'
    elif isinstance(node, ast.Constant) and str(node.value).partition(':')[0] == 'cuda':
        yield function, 'name' if node in factory_arguments else 'method'
    elif isinstance(node, ast.Name) and node.id == 'get_current_device':
        yield function, 'name'
    elif isinstance(node, (ast.Import, ast.ImportFrom)) and re.search(r'\bcuda\b', ast.unparse(node)):
        yield function, 'method'
    elif isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix('torch.') in FACTORIES:
        factory_arguments = [keyword.value for keyword in node.keywords if keyword.arg == 'device']
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == 'to_device':
        factory_arguments = node.args[1:2]
    for child in ast.iter_child_nodes(node):
        yield from cuda_uses(child, function, factory_arguments)


def unhandled(sources):
    targets = (target.removesuffix('?') for target in (*MOVERS, *TEACHER_LOADERS, *events.BUILD.targets))
    movers = {(target.partition(':')[0], target.replace(':', '.').rpartition('.')[2]) for target in targets}
    return {
        (module.removeprefix('swift.megatron.'), function)
        for module, source in sources.items()
        for function, kind in cuda_uses(ast.parse(source))
        if not (module in MODULES if kind == 'name' else (module, function) in movers)
    }


def test_every_cuda_call_in_upstreams_megatron_code_is_handled_or_listed():
    site = Path(metadata.distribution('ms-swift').locate_file(''))
    sources = {
        '.'.join(path.relative_to(site).with_suffix('').parts): path.read_text(encoding='utf-8')
        for path in (site / 'swift/megatron').rglob('*.py')
    }
    assert unhandled(sources) - LISTED.keys() == set()

    sources['swift.megatron.trainers.base'] += '\ndef added(x):\n    return x.cuda()'
    sources['swift.megatron.trainers.new'] = 'def added():\n    torch.cuda.synchronize()'
    assert unhandled(sources) - LISTED.keys() == {('trainers.base', 'added'), ('trainers.new', 'added')}
