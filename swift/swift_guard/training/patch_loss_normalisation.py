from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, Trainer, dist, mpu

_TRAINER = 'swift.megatron.trainers.trainer:MegatronTrainer'
PATCH = Patch(
    group='results',
    fault='`--calculate_per_token_loss true` multiplies the gradient of a loss that counts no tokens, such as DPO, by '
    'the number of data- and context-parallel ranks. With `false`, context parallelism weighs a token by its shard.',
    retire_when='ms-swift normalises these losses alike in every layout.',
    contract={
        'MegatronTrainer.loss_func': 'Under context parallelism without a per-token loss, it returns the token count '
        'of all shards, and a loss scaled to match.'
    },
    changes_numbers='The scale of the gradient, with `--calculate_per_token_loss` or context parallelism.',
    fault_in={_TRAINER: 'loss_func', 'swift.megatron.arguments.megatron_args:MegatronArguments': '_set_default'},
)


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments._set_default')
def average_over_rows(original: Original[None], self: Arguments) -> None:
    original(self)
    counts_no_tokens = self.rlhf_type in ('dpo', 'kto', 'rm') or self.task_type != 'causal_lm'
    if self.calculate_per_token_loss and counts_no_tokens:
        self.calculate_per_token_loss = False
        if is_rank_zero():
            logger.warning('--calculate_per_token_loss true has no effect: this loss is a mean over rows.')


@PATCH.wraps(f'{_TRAINER}.loss_func')
def count_the_whole_micro_batch(original: Original[Any], self: Trainer, *args: object, **kwargs: object) -> Any:
    result, shards = original(self, *args, **kwargs), self.args.context_parallel_size
    if shards == 1 or self.args.calculate_per_token_loss:
        return result
    loss, tokens, metrics = result
    dist.all_reduce(tokens, group=mpu.get_context_parallel_group())
    return loss * shards, tokens, metrics  # the gradients are averaged over the shards
