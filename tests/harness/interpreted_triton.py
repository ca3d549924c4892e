"""Run Triton kernels in Triton's own interpreter, which needs no GPU."""

import os


def install():
    """Turn Triton's interpreter on. Call this before any kernel is defined."""
    os.environ['TRITON_INTERPRET'] = '1'
    from triton.runtime import Autotuner

    create = Autotuner.__init__

    def with_one_configuration(self, function, names, configs, *args, **kwargs):
        """Give the autotuner a single configuration, so that it has nothing to time."""
        kwargs['do_bench'] = lambda *args, **options: 0  # Triton 3.3 would ask a GPU's driver for its timer
        create(self, function, names, configs[:1], *args, **kwargs)

    Autotuner.__init__ = with_one_configuration


class _Index(int):
    def to(self, dtype):
        return self


def counting(*limits):
    """Replace `range` in a kernel. A compiled kernel's index has the method `to`, and a plain int does not."""
    return [_Index(index) for index in range(*limits)]
