from typing import Any

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import ROLLOUT_METHODS, Arguments, Dataset, Original, mpu

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'
PATCH = Patch(
    group='results',
    fault='`--save_strategy epoch` rounds an epoch down to whole steps once, so saves and evaluations drift from the '
    "epochs' ends by up to a step with each epoch.",
    retire_when='ms-swift counts epochs in rows.',
    contract={
        'DefaultFlowCallback.on_step_end': 'The function sees `save_steps` and `eval_steps` of 1 or 0. The patch '
        'steps aside once a plugin changes either.'
    },
    changes_numbers='The steps at which `--save_strategy epoch` saves and evaluates.',
    fault_in={_ARGUMENTS: 'init_iters'},
    swaps={_ARGUMENTS: 'save_steps eval_steps'},
)

_rows_in_an_epoch = 0
_upstream_intervals = (0, 0)  # save_steps and eval_steps, as upstream has derived them from the epoch


@PATCH.wraps(f'{_ARGUMENTS}.init_iters')
def count_the_rows(original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset) -> None:
    global _rows_in_an_epoch, _upstream_intervals
    original(self, train_dataset, val_dataset)
    _upstream_intervals = (self.save_steps, self.eval_steps)
    _rows_in_an_epoch = 0
    if self.save_strategy == 'epoch' and self.rlhf_type not in ROLLOUT_METHODS:
        at_once = self.micro_batch_size * mpu.get_data_parallel_world_size()
        _rows_in_an_epoch = len(train_dataset) - len(train_dataset) % at_once  # the sampler drops the rest


@PATCH.wraps('swift.megatron.callbacks.default_flow:DefaultFlowCallback.on_step_end')
def stop_at_the_last_whole_step(original: Original[None], self: Any) -> None:
    """As the run's own last step is chosen."""
    changed_by_a_plugin = (self.args.save_steps, self.args.eval_steps) != _upstream_intervals
    if not _rows_in_an_epoch or changed_by_a_plugin:
        return original(self)
    size = self.args.global_batch_size
    every = int(-(self.state.consumed_train_samples + size) % _rows_in_an_epoch < size)
    with swapped(self.args, save_steps=every, eval_steps=every):
        original(self)
