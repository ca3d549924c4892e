import inspect
import sys
from types import ModuleType

from tests.harness.nodes import run_python
from tests.harness.ranks import in_process
from tests.harness.training import without


def our_wrappers_after_repatching():
    """MindSpeed's way: set the attribute to its own function, whatever was there."""
    from megatron.core.optimizer import DistributedOptimizer
    from swift.model.npu_patch import mindspeed as upstream

    name = '_build_model_and_main_param_groups'
    replacement = classmethod(inspect.unwrap(getattr(DistributedOptimizer, name).__func__))
    adaptor = sys.modules['mindspeed.megatron_adaptor'] = ModuleType('mindspeed.megatron_adaptor')
    adaptor.repatch = lambda args: setattr(DistributedOptimizer, name, replacement)
    sys.modules['mindspeed'] = ModuleType('mindspeed')
    # Upstream's later steps reach into the real MindSpeed.
    vars(upstream).update({step: lambda *args: None for step in vars(upstream) if step.startswith('patch_mindspeed')})
    upstream.apply_mindspeed_patches({})
    return [wrap.owner.name for wrap in getattr(getattr(DistributedOptimizer, name), '_swift_guard_wraps', ())]


def test_our_wrappers_survive_repatching():
    assert in_process(our_wrappers_after_repatching, env=without('mindspeed-repatch')) == []
    assert in_process(our_wrappers_after_repatching) == ['fp32-optimizer-shards']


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


def repatch_beside_a_plugin():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    train_step = BaseMegatronTrainer.train_step
    plugins = BaseMegatronTrainer.train_step = lambda self, *args, **kwargs: train_step(self, *args, **kwargs)
    return our_wrappers_after_repatching(), BaseMegatronTrainer.train_step is plugins


def test_a_plugins_wrapper_is_left_alone():
    assert in_process(repatch_beside_a_plugin) == (['fp32-optimizer-shards'], True)
