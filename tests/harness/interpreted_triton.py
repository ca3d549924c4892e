"""Run Triton kernels in Triton's own interpreter, which needs no GPU."""

import os


def install():
    """Before any kernel is defined."""
    os.environ['TRITON_INTERPRET'] = '1'
    import triton

    autotune = triton.autotune
    # With one configuration there is nothing to time.
    triton.autotune = lambda configs, key, **options: autotune(configs[:1], key)
