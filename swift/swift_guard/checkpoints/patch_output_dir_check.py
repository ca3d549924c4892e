import math
import uuid
from pathlib import Path

from swift_guard.checkpoints import space
from swift_guard.cluster import barrier, identity
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch, events
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    group='supervision',
    fault='An output folder that is too small is found out at the first save, hours into the job, and one that a node '
    'cannot write to ends in a bare traceback.',
    retire_when='ms-swift checks the folder before it trains.',
    stops_job='The output folder is read-only, or too small for one checkpoint.',
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_output_dir')
def check_access(original: Original[None], self: Arguments) -> None:
    space.require_writable(self.output_dir or 'megatron_output')
    original(self)


@PATCH.acts(events.TRAIN.before)
def check_space(call: events.TrainerCall) -> None:
    trainer = call.trainer
    args, share = trainer.args, space.share_of_a_checkpoint(trainer.args, trainer.unwrapped_models)
    to_write = math.ceil(max(0, args.train_iters - trainer.state.iteration) / (args.save_steps or math.inf)) or 1
    if args.save_total_limit:  # one more is written before the oldest goes
        kept = len(list(Path(args.output_dir).glob('checkpoint-*[0-9]')))
        to_write = min(to_write, max(1, args.save_total_limit + 1 - kept))
    if trainer.state.iteration < args.train_iters:
        with barrier.meet('space') as ranks:
            if shortage := _shortage(ranks, args.output_dir, share, to_write):
                raise SwiftGuardError(shortage)


def _shortage(ranks: barrier.Meeting, folder: str, share: float, to_write: int) -> str | None:
    """Rank 0 leaves a mark, and the nodes that cannot see it have a disk of their own."""
    mark = Path(folder, f'.swift_guard_{uuid.uuid4().hex}')
    try:
        if ranks.rank == 0 and ranks.world_size > 1:
            mark.touch()
        seen = Path(folder, ranks.decide(mark.name, lambda names: names[0]))
        disk = 0 if ranks.rank == 0 or seen.exists() else identity.node()
        by_disk = ranks.decide([disk, share], _sum_by_disk)
    finally:
        mark.unlink(missing_ok=True)
    if len(by_disk) == 1:
        return ranks.decide(None, lambda _: space.shortage(folder, by_disk['0'], to_write))
    if local_rank() == 0 and disk == identity.node():
        space.shortage(folder, by_disk[str(disk)], to_write, certain=False)
    return None


def _sum_by_disk(shares: list[tuple[int, float]]) -> dict[str, float]:
    return {str(disk): sum(share for its, share in shares if its == disk) for disk in {disk for disk, _ in shares}}
