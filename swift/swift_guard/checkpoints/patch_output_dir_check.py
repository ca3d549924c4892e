"""output-dir-check: check before training that the output folder is writable and large enough.

Upstream: `MegatronSftArguments._init_output_dir` creates the folder. Nothing checks its free space.

Problem: a disk that is too small ends the job at its first save, which may be hours after the start. A folder that one
node cannot write to ends the job with a traceback that names neither the flag nor the node.

Fix: test the folder on every rank at the start. Before the first step, estimate the size of a checkpoint (see
space.py). Stop if not even one fits, and warn if only some of the run's checkpoints fit.
"""

import math
import uuid
from pathlib import Path

from swift_guard.checkpoints import space
from swift_guard.cluster import barrier, identity
from swift_guard.common import run_state
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch, events
from swift_guard.run import resume
from swift_guard.upstream import Arguments, Original, Trainer

PATCH = Patch(
    group='supervision',
    fault='An output folder that is too small is noticed only at the first save, hours into the job. A folder that a '
    'node cannot write to causes a traceback without an explanation.',
    retire_when='ms-swift checks the folder before it trains.',
    stops_job='The output folder is read-only, or too small for one checkpoint.',
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_output_dir')
def check_write_access(original: Original[None], self: Arguments) -> None:
    space.require_writable(self.output_dir or 'megatron_output')
    original(self)


@PATCH.acts(events.TRAIN.before)
def check_free_space(call: events.TrainerCall) -> None:
    """Raise on every rank if the output folder has no room for one checkpoint."""
    trainer = call.trainer
    args = trainer.args
    num_checkpoints = _num_checkpoints_to_make_room_for(trainer)
    need_of_this_rank = _need_of_this_rank(trainer, num_checkpoints)
    if trainer.state.iteration >= args.train_iters:  # The job has already finished.
        return

    with barrier.open_barrier('space') as ranks:
        shortage = _check_disks(ranks, args.output_dir, need_of_this_rank, num_checkpoints)
        if shortage:
            raise SwiftGuardError(shortage)


def _need_of_this_rank(trainer: Trainer, num_checkpoints: int) -> space.Need:
    args = trainer.args
    checkpoint_bytes = space.checkpoint_bytes_of_this_rank(args, trainer.unwrapped_models)
    optional_bytes = 0.0
    if run_state.of(trainer).best_copies is not None:
        optional_bytes = space.merged_bytes_of_this_rank(args, trainer.unwrapped_models)
    total_bytes = space.bytes_of_checkpoints(args, num_checkpoints, checkpoint_bytes, optional_bytes)
    return space.Need(checkpoint_bytes, total_bytes)


def _num_checkpoints_to_make_room_for(trainer: Trainer) -> int:
    """Return the largest number of checkpoints that the rest of the run adds to the disk."""
    args = trainer.args
    count = 1  # The last step is always saved.
    remaining_steps = args.train_iters - trainer.state.iteration
    if args.save_steps and remaining_steps > 0:
        count = math.ceil(remaining_steps / args.save_steps)

    if args.save_total_limit:
        # Upstream writes a new checkpoint before it deletes the oldest, so there is briefly one more than the limit.
        num_existing = len(resume.checkpoints_in(Path(args.output_dir)))
        count = min(count, max(1, args.save_total_limit + 1 - num_existing))
    return count


def _check_disks(
    ranks: barrier.Barrier, folder: str, need_of_this_rank: space.Need, num_checkpoints: int
) -> str | None:
    """Compare each disk's free space with what its ranks will write. Return an error message, or None."""
    # Find out which nodes share rank 0's disk: rank 0 creates a file, and a node that cannot see it has its own disk.
    # A disk is known by the number of its node, so rank 0's disk is number 0.
    probe = Path(folder, f'.swift_guard_{uuid.uuid4().hex}')
    try:
        if ranks.rank == 0 and ranks.world_size > 1:
            probe.touch()
        probe_of_rank_zero = Path(folder, ranks.decide(probe.name, lambda names: names[0]))
        uses_disk_of_rank_zero = ranks.rank == 0 or probe_of_rank_zero.exists()
        disk = 0 if uses_disk_of_rank_zero else identity.node()
        bytes_by_disk = ranks.decide([disk, *need_of_this_rank], _sum_by_disk)
    finally:
        probe.unlink(missing_ok=True)

    need = space.Need(*bytes_by_disk[str(disk)])
    if len(bytes_by_disk) == 1:
        # Rank 0 checks the shared disk, and every rank gets its answer.
        return ranks.decide(None, lambda _: space.check_free_space(folder, need, num_checkpoints))

    # With several disks, one rank checks each disk, and can only warn.
    if local_rank() == 0 and disk == identity.node():
        space.check_free_space(folder, need, num_checkpoints, shared=False)
    return None


def _sum_by_disk(disks_and_bytes: list[tuple[int, float, float]]) -> dict[str, space.Need]:
    """Add up the ranks' bytes for each disk. The keys are strings, because the result is sent as JSON."""
    bytes_by_disk: dict[str, space.Need] = {}
    for disk, one_checkpoint, all_checkpoints in disks_and_bytes:
        so_far = bytes_by_disk.get(str(disk), space.Need(0, 0))
        bytes_by_disk[str(disk)] = space.Need(
            so_far.one_checkpoint + one_checkpoint, so_far.all_checkpoints + all_checkpoints
        )
    return bytes_by_disk
