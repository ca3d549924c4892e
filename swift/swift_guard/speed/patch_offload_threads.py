"""offload-threads: give the offloaded optimizer more than one CPU thread.

Upstream: with `--optimizer_cpu_offload true`, Megatron's `HybridDeviceOptimizer.step` runs Adam on the host, with as
many threads as torch has. torchrun sets OMP_NUM_THREADS=1 when it starts several ranks on a node.

Problem: each rank updates its parameters on one core. The other cores are idle, and the devices wait for the update.

Fix: for the duration of the update, raise torch's number of threads to the rank's share of the node's cores. The fused
Adam splits its work at cache-line boundaries, so any number of threads gives the same bits.
"""

from swift_guard.patching import MEGATRON_CORE, Patch, events
from swift_guard.speed import cores
from swift_guard.upstream import Optimizer, Original, T

PATCH = Patch(
    group='speed',
    fault='torchrun gives each rank one thread, so an offloaded Adam leaves most cores idle while the devices wait.',
    retire_when='Megatron runs its host optimizer on all the cores that are available to a rank.',
    contract={'HybridDeviceOptimizer.step': '`torch.get_num_threads()` is higher during the update.'},
    versions=MEGATRON_CORE,
)


@PATCH.acts(events.TRAIN.before)
def read_cpu_quota(call: events.TrainerCall) -> None:
    """Read the cgroup's CPU quota before training, so that no step opens a file."""
    cores.available()


@PATCH.wraps('megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer.step')
def step_with_more_threads(original: Original[T], self: Optimizer, *args: object, **kwargs: object) -> T:
    """Run a fused optimizer's update with more threads. If torch has several threads already, change nothing."""
    if not self.defaults.get('fused'):
        return original(self, *args, **kwargs)
    with cores.more_threads(cores.share_of_rank()):
        return original(self, *args, **kwargs)
