"""loss-normalisation: make the scale of the gradient independent of the parallel layout.

Upstream: with `--calculate_per_token_loss true`, Megatron sums the gradients over the data- and context-parallel ranks,
and divides by the number of tokens that the loss function has reported. With `false`, each rank divides its loss by its
own token count from `MegatronTrainer.loss_func`, and the gradients are averaged over those ranks.

Problem: (1) Losses such as DPO's are means over samples, and report no tokens. With `true` their sum is never divided,
so the gradient grows with the number of ranks. (2) With `false` and C context-parallel shards, where shard i has the
summed loss L_i of n_i tokens, the result is mean(L_i / n_i) instead of sum(L_i) / sum(n_i). A token counts for more
if its shard has few supervised tokens.

Fix: (1) Set the flag to false for those losses, with a warning. (2) Report C * L_i as the loss and sum(n_i) as the
token count. The mean over the shards is then sum(L_i) / sum(n_i).
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Arguments, Original, Trainer, dist, mpu

_TRAINER = 'swift.megatron.trainers.trainer:MegatronTrainer'
_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'

PATCH = Patch(
    group='results',
    fault='`--calculate_per_token_loss true` multiplies the gradient of a loss that counts no tokens, such as DPO, by '
    "the number of data- and context-parallel ranks. With `false` and context parallelism, a token's weight depends "
    'on the shard that holds it.',
    retire_when='ms-swift normalises these losses in the same way in every layout.',
    contract={
        'MegatronTrainer.loss_func': 'Under context parallelism without a per-token loss, the function returns the '
        'token count of all shards, and a loss that is scaled to match.'
    },
    changes_numbers='The scale of the gradient, with `--calculate_per_token_loss` or context parallelism.',
    fault_in={_TRAINER: 'loss_func', _ARGUMENTS: '_set_default'},
)


def _loss_counts_no_tokens(rlhf_type: str | None, task_type: str) -> bool:
    return rlhf_type in ('dpo', 'kto', 'rm') or task_type != 'causal_lm'


@PATCH.wraps(f'{_ARGUMENTS}._set_default')
def disable_per_token_loss(original: Original[None], self: Arguments) -> None:
    """Set --calculate_per_token_loss to false if the job's loss is a mean over samples."""
    original(self)
    if self.calculate_per_token_loss and _loss_counts_no_tokens(self.rlhf_type, self.task_type):
        self.calculate_per_token_loss = False
        if is_rank_zero():
            logger.warning(
                "--calculate_per_token_loss true has no effect, because this job's loss is a mean over samples. You "
                'can remove the flag.'
            )


@PATCH.wraps(f'{_TRAINER}.loss_func')
def count_tokens_of_all_shards(original: Original[Any], self: Trainer, *args: object, **kwargs: object) -> Any:
    """Make Megatron divide each shard's loss by the token count of the full micro-batch."""
    result = original(self, *args, **kwargs)
    num_shards = self.args.context_parallel_size
    if num_shards == 1 or self.args.calculate_per_token_loss:
        return result

    loss, num_tokens, metrics = result
    dist.all_reduce(num_tokens, group=mpu.get_context_parallel_group())
    # Megatron averages the gradients over the shards. This factor turns that mean into a sum.
    return loss * num_shards, num_tokens, metrics


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--calculate_per_token_loss true` with DP or CP, in DPO, KTO, reward models, classification, embeddings '
        'or rerankers',
        consequence='The gradient grows with the DP and CP sizes, so clipping is too strong.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the scale of this job's gradient",
    )
)
def gradient_grows_with_ranks(job: JobFacts) -> str | None:
    # The patch clears the flag before it is saved, so a patched job is never found. That job gets a warning instead.
    if not job['calculate_per_token_loss'] or job.dp * job.cp == 1 or job.is_export:
        return None
    if not _loss_counts_no_tokens(job['rlhf_type'], job['task_type'] or 'causal_lm'):
        return None
    method = str(job['rlhf_type'] or job['task_type'])
    return f'The job trains {method:.40} with --calculate_per_token_loss true, DP {job.dp} and CP {job.cp}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='SFT with `--calculate_per_token_loss false` and CP',
        consequence="A token's weight in the loss depends on how many supervised tokens its shard has.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the weights of this job's tokens",
    )
)
def tokens_weighted_by_shard(job: JobFacts) -> str | Possibly | None:
    if job.cp == 1 or job['calculate_per_token_loss'] is not False or job.is_export:
        return None
    if job['rlhf_type'] is not None or job['task_type'] != 'causal_lm':
        return None
    evidence = f'The job has --calculate_per_token_loss false and CP {job.cp}.'
    if job['loss_scale'] == 'all' and job['padding_free']:
        return Possibly(f'{evidence} Nearly every token is supervised, so this matters only if the samples are short.')
    return evidence
