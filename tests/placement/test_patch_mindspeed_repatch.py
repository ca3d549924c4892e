"""mindspeed-repatch: our wrappers survive MindSpeed's second round of patches."""

import inspect
import sys
from types import ModuleType

from tests.harness.nodes import run_python
from tests.harness.ranks import in_process
from tests.harness.training import argv, without

METHOD = '_set_main_param_and_optimizer_states'


def repatch_as_mindspeed_does():
    """Set a wrapped method to MindSpeed's own function, whatever was there."""
    from megatron.core.optimizer import DistributedOptimizer

    setattr(DistributedOptimizer, METHOD, inspect.unwrap(getattr(DistributedOptimizer, METHOD)))


def our_wrappers_after_repatching(flags):
    from megatron.core.optimizer import DistributedOptimizer
    from swift.megatron.pipelines.train import sft

    if hasattr(sft, 'apply_mindspeed_patches'):
        from swift.model.npu_patch import mindspeed as upstream

        adaptor = sys.modules['mindspeed.megatron_adaptor'] = ModuleType('mindspeed.megatron_adaptor')
        adaptor.repatch = lambda args: repatch_as_mindspeed_does()
        sys.modules['mindspeed'] = ModuleType('mindspeed')
        sft.apply_mindspeed_patches = upstream.apply_mindspeed_patches
    else:  # before ms-swift 4.5
        upstream = sft
        sft.repatch = lambda args: repatch_as_mindspeed_does()
    # Upstream's other steps reach into the real MindSpeed.
    vars(upstream).update({step: lambda *args: None for step in vars(upstream) if step.startswith('patch_mindspeed')})
    sft.MegatronSft(argv(flags))
    return [wrap.owner.name for wrap in getattr(getattr(DistributedOptimizer, METHOD), '_swift_guard_wraps', ())]


def test_our_wrappers_survive_repatching(sft, tmp_path):
    flags = {**sft, 'output_dir': tmp_path}
    assert in_process(our_wrappers_after_repatching, flags, env=without('mindspeed-repatch')) == []
    assert 'resume-remainders' in in_process(our_wrappers_after_repatching, flags)


SEES_AN_NPU = """
import swift.model, torch, transformers.utils, types
torch.npu = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 8, set_device=print)
transformers.utils.is_torch_npu_available = lambda: True
import swift.megatron
"""


def test_mindspeed_is_imported_before_anything_that_it_must_patch(tmp_path):
    (tmp_path / 'mindspeed').mkdir()
    (tmp_path / 'mindspeed/megatron_adaptor.py').write_text(
        'import sys\n'
        'print(sorted({"megatron.core", "mcore_bridge", "transformer_engine"} & sys.modules.keys()))\n'
        'sys.exit()'
    )
    result = run_python(SEES_AN_NPU, env={'PYTHONPATH': tmp_path, 'RANK': 3, 'LOCAL_RANK': 3})
    assert result.stdout.split() == ['3', '[]'], result.stderr


def repatch_beside_a_plugin(flags):
    from swift.megatron.trainers.base import BaseMegatronTrainer

    train_step = BaseMegatronTrainer.train_step
    plugins = BaseMegatronTrainer.train_step = lambda self, *args, **kwargs: train_step(self, *args, **kwargs)
    return our_wrappers_after_repatching(flags), BaseMegatronTrainer.train_step is plugins


def test_a_plugins_wrapper_is_left_alone(sft, tmp_path):
    wrappers, plugin_is_outermost = in_process(repatch_beside_a_plugin, {**sft, 'output_dir': tmp_path})
    assert 'resume-remainders' in wrappers
    assert plugin_is_outermost
