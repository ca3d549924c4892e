import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard.checkpoint import space
from swift_guard.cluster import meeting
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch

PATCH = Patch(
    'output-dir-check',
    fault='An output folder that is too small is found out at the first save, hours into the job, and one that a node '
    'cannot write to ends in a bare traceback.',
    retire_when='ms-swift checks the folder before it trains.',
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_output_dir')
def check_access(original: Callable[..., None], self: Any) -> None:
    space.require_writable(self.output_dir or 'megatron_output')
    original(self)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.train')
def check_space(original: Callable[..., None], self: Any, train_dataset: Any, val_dataset: Any) -> None:
    args, share = self.args, space.share_of_a_checkpoint(self.args, self.unwrapped_models)
    to_write = math.ceil(max(0, args.train_iters - self.state.iteration) / (args.save_steps or math.inf)) or 1
    if args.save_total_limit:  # one more is written before the oldest goes
        kept = len(list(Path(args.output_dir).glob('checkpoint-*[0-9]')))
        to_write = min(to_write, max(1, args.save_total_limit + 1 - kept))
    if self.state.iteration < args.train_iters:
        with meeting.meet('space') as ranks:
            shortage = ranks.decide(share, lambda shares: space.shortage(args.output_dir, sum(shares), to_write))
            if shortage:
                raise SwiftGuardError(shortage)
    original(self, train_dataset, val_dataset)
