"""An Ascend node without the hardware. Ranks run with the portable kernels and without the CPU adaptor.

There are two simulations, and both use the device in runtime.py:

- `on_npu()` gives one rank on `npu:3`, without torch_npu. site/ starts it, and adaptor.py makes Megatron run on it.
- `ascend_path()` gives several ranks with torch_npu. ascend/ starts it, and package.py builds torch_npu from hccl.py,
  kernels.py and tensors.py. MindSpeed is either a real checkout or the small one in imitation/.
"""

from pathlib import Path

from swift_guard.patching import names

# The one rank is the node's fourth, so that a bare index, `npu` and device 0 all differ from its device.
ON_NPU = {'import_path': [Path(__file__).parent / 'site'], 'env': {'LOCAL_RANK': 3}}


def on_npu(env=None):
    """Return the options of a job on the simulated NPU. Skip the test where torch cannot simulate one."""
    if not names.exists('torch.utils.backend_registration:_setup_privateuseone_for_python_backend'):
        import pytest  # ranks import this package too

        pytest.skip('The simulated NPU needs torch 2.10 or newer.')
    return {**ON_NPU, 'env': {**ON_NPU['env'], **(env or {})}}


def ascend_path(mindspeed=Path(__file__).parent / 'imitation'):
    """Return the import path of a node with torch_npu, on which ms-swift applies its own NPU patches."""
    return Path(__file__).parent / 'ascend', Path(mindspeed)
