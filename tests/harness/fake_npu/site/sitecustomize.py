"""Install the simulated NPU and its adaptor. Python runs this file at start-up."""

import os

os.environ.update(SWIFT_GUARD_DEVICE='auto', SWIFT_GUARD_KERNELS='torch', CUDA_VISIBLE_DEVICES='')

from tests.harness.fake_npu import adaptor, runtime

runtime.install()
adaptor.install()
