"""The kernels that a test can train on: the portable kernels, or an old or a new release of Transformer Engine."""

from typing import NamedTuple

from tests.harness import long
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.training import train, without

PORTABLE = 'portable'
REAL_TE = (OLD_TE, NEW_TE)
# `make test` has the time for one backend, and `make test-long` runs the others.
EVERY_BACKEND = (NEW_TE, *(long(name) for name in (OLD_TE, PORTABLE)))


class Backend(NamedTuple):
    """A set of kernels. An empty import path selects the portable kernels."""

    import_path: tuple = ()

    def train(self, flags, output_dir, *setups, env=None, **options):
        """Run `training.train` on these kernels."""
        if self.import_path:
            # In fp32 TE has only its unfused attention, and a probe would import the stack again for every run.
            flags = flags if flags.get('bf16') else {**flags, 'attention_backend': 'auto'}
            env = {**(env or {}), **without('attention-probe', (env or {}).get('SWIFT_GUARD_DISABLE', ''))}
        if flags.get('use_megatron_fsdp'):
            env = {**(env or {}), 'CUDA_DEVICE_MAX_CONNECTIONS': 32}  # Megatron-FSDP refuses upstream's 1
        return train(flags, output_dir, *setups, env=env, import_path=self.import_path, **options)
