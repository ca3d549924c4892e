"""Set the environment of a node with torch_npu. Python runs this file at start-up."""

import os
import sys

os.environ.update(SWIFT_GUARD_DEVICE='auto', CUDA_VISIBLE_DEVICES='')
if any(path.endswith('imitation') for path in sys.path):  # it has no layers of its own
    os.environ['SWIFT_GUARD_KERNELS'] = 'torch'
os.environ['TRITON_INTERPRET'] = '1'  # MindSpeed defines Triton kernels on import
