"""best-checkpoint: make every rank know which checkpoint is the best.

Upstream: in `BaseMegatronTrainer._determine_best_metric`, the last rank compares the new metric with the best one, and
shares the result in a float64 all-reduce. It looks the metric up by its name without the prefix `eval_`.

Problem: (1) Ascend's HCCL has no float64, so MindSpeed reduces an fp32 copy and discards the result. Rank 0 never
learns of the best checkpoint, and its rotation can delete it. (2) `--metric_for_best_model eval_loss`, which is how the
log spells the name, matches no metric, so no best checkpoint is chosen.

Fix: (1) Send the bits of the float64 values as int32. (2) Accept both spellings, and warn about an unknown name.
"""

from swift_guard.cluster.identity import is_last_rank
from swift_guard.device import get_device
from swift_guard.log import warn_once
from swift_guard.patching import Overlay, Patch, swapped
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
