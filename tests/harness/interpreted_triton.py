"""Run Triton kernels in Triton's own interpreter, which needs no GPU."""

import os


def install():
    """Before any kernel is defined."""
    os.environ['TRITON_INTERPRET'] = '1'
    from triton.runtime import Autotuner

    create = Autotuner.__init__

    def with_one_configuration(self, function, names, configs, *args, **kwargs):
        """Then there is nothing to time."""
        create(self, function, names, configs[:1], *args, **kwargs)

    Autotuner.__init__ = with_one_configuration
