"""best-checkpoint: make every rank know which checkpoint is the best.

Upstream: in `BaseMegatronTrainer._determine_best_metric`, the last rank compares the new metric with the best one, and
shares the result in a float64 all-reduce. It looks the metric up by its name without the prefix `eval_`.

Problem: (1) Ascend's HCCL has no float64, so MindSpeed reduces an fp32 copy and discards the result. Rank 0 never
learns of the best checkpoint, and its rotation can delete it. (2) `--metric_for_best_model eval_loss`, which is how the
log spells the name, matches no metric, so no best checkpoint is chosen.

Fix: (1) Send the bits of the float64 values as int32. (2) Accept both spellings, and warn about an unknown name.
"""

from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.cluster.identity import is_last_rank
from swift_guard.device import get_device
from swift_guard.log import warn_once
from swift_guard.patching import Overlay, Patch, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.run import job_datasets, launch_log
from swift_guard.upstream import TRAINER, Json, Original, Tensor, Trainer, swift

PATCH = Patch(
    group='results',
    fault='The best metric is shared in a float64 all-reduce, whose result MindSpeed discards, so rank 0 can delete '
    'the best checkpoint. With `--metric_for_best_model eval_loss`, which is how the log spells it, no best checkpoint '
    'is chosen.',
    retire_when='ms-swift shares the best metric in a dtype that HCCL supports.',
    changes_numbers='Which checkpoint counts as the best.',
    swaps={'swift.megatron.trainers.base': 'torch get_current_device'},
)

_KEEPS_THE_METRIC_ON_ONE_RANK = Versions('ms-swift', below='4.1')  # These releases have no all-reduce at all.


@PATCH.wraps(f'{TRAINER}._determine_best_metric')
def share_best_metric_as_integers(original: Original[bool], self: Trainer, metrics: Json | None) -> bool:
    """Let upstream create its float64 tensor on the host, and replace the all-reduce that shares it."""
    torch = swift.megatron.trainers.base.torch

    def all_reduce(values: Tensor) -> None:
        # Every rank but one gives zeros, so the sum of the bit patterns is exactly that rank's values.
        bits = values.view(torch.int32).to(get_device())
        torch.distributed.all_reduce(bits)
        values.view(torch.int32).copy_(bits)

    patched_torch = Overlay(torch, distributed=Overlay(torch.distributed, all_reduce=all_reduce))
    with swapped(swift.megatron.trainers.base, torch=patched_torch, get_current_device=lambda: 'cpu'):
        return original(self, _with_prefixed_names(metrics, self.args.metric_for_best_model))


def _with_prefixed_names(metrics: Json | None, metric_for_best_model: str) -> Json | None:
    """Return the metrics under both spellings, such as `loss` and `eval_loss`. Warn if the wanted one is missing."""
    if not metrics or not is_last_rank():  # Only the last rank chooses the best checkpoint.
        return metrics

    both_spellings = {f'eval_{name}': value for name, value in metrics.items()}
    both_spellings.update(metrics)
    if metric_for_best_model not in both_spellings:
        warn_once(
            f'No best checkpoint is chosen, because --metric_for_best_model {metric_for_best_model} is not a metric of '
            f'this evaluation. Use one of: {", ".join(metrics)}.'
        )
    return both_spellings


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='`--metric_for_best_model eval_loss`, or another name that starts with `eval_`',
        consequence='No best checkpoint is chosen, so `--save_total_limit` keeps only the newest checkpoints.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='Choose the best of the remaining checkpoints from the evaluations in `logging.jsonl`.',
        corrects="this job's choice of the best checkpoint",
    )
)
def no_best_checkpoint_is_chosen(job: JobFacts) -> str | None:
    if not _has_prefixed_metric(job) or not job_datasets.has_validation(job.flags):
        return None
    if not job.had_on(PATCH.name) and launch_log.summary(job.outputs.folder).get('best_model_checkpoint'):
        return None
    return f'The job has --metric_for_best_model {job["metric_for_best_model"]:.60}, which matches no metric.'


def _has_prefixed_metric(job: JobFacts) -> bool:
    return str(job['metric_for_best_model']).startswith('eval_')


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='`--save_total_limit` and a validation set, with `--metric_for_best_model eval_loss`, or with several '
        'ranks on MindSpeed or on ms-swift 4.0',
        consequence='Rank 0 does not know which checkpoint is the best, and deletes it like any other old checkpoint.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The remaining checkpoints are intact, so train again only if you need the deleted one. On ms-swift '
        '4.0 the patch is off, so upgrade ms-swift first.',
        corrects="the rotation of this job's checkpoints, which could delete the best one",
    )
)
def best_checkpoint_is_deleted(job: JobFacts) -> str | None:
    limit = job['save_total_limit']
    if not limit or not job_datasets.has_validation(job.flags):
        return None
    if job.ranks == 1 and not _has_prefixed_metric(job):
        return None

    if job.outputs.folder and not job.had_on(PATCH.name):
        kept_steps = {save.step for save in job.outputs.saves}
        if len(kept_steps) < limit:  # Rotation has deleted nothing, or the folder is a lone checkpoint.
            return None
        best = launch_log.summary(job.outputs.folder).get('best_model_checkpoint')
        if best:
            best_step = SavedFolder(Path(best)).step
            if best_step in kept_steps or job.ranks == 1:
                return None
            return f'The log names checkpoint-{best_step} as the best, but that checkpoint is no longer in the folder.'

    if _has_prefixed_metric(job):
        cause = f'--metric_for_best_model {job["metric_for_best_model"]:.60}'
    elif job['use_flash_attn'] or job.releases.recorded.get('mindspeed'):  # ms-swift sets that flag on MindSpeed.
        cause = f'{job.ranks} ranks on MindSpeed'
    elif job.releases.within(_KEEPS_THE_METRIC_ON_ONE_RANK):
        cause = f'{job.ranks} ranks on ms-swift 4.0'
    else:
        return None
    return f'The job has --save_total_limit {limit} and {cause}. The best checkpoint is kept only if it is a new one.'
