import os

os.environ.update(SWIFT_GUARD_DEVICE='auto', CUDA_VISIBLE_DEVICES='')
os.environ['TRITON_INTERPRET'] = '1'  # MindSpeed defines Triton kernels on import
