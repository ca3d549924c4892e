from swift_guard.cluster.identity import is_last_rank
from swift_guard.device import get_device
from swift_guard.log import warn_once
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import TRAINER, Json, Original, Tensor, Trainer, swift

PATCH = Patch(
    group='results',
    fault='The best metric is shared in a float64 all-reduce, whose result MindSpeed discards, so rank 0 can delete '
    'the best checkpoint. `--metric_for_best_model eval_loss`, as the log spells it, chooses none.',
    retire_when='ms-swift shares it in a dtype that HCCL has.',
    changes_numbers='Which checkpoint counts as the best.',
    swaps={'swift.megatron.trainers.base': 'torch get_current_device'},
)


@PATCH.wraps(f'{TRAINER}._determine_best_metric')
def share_as_integers(original: Original[bool], self: Trainer, metrics: Json | None) -> bool:
    torch = swift.megatron.trainers.base.torch

    def all_reduce(values: Tensor) -> None:
        # Every rank but one gives zeros, so the sum of the bit patterns is that rank's values, exactly.
        bits = values.view(torch.int32).to(get_device())
        torch.distributed.all_reduce(bits)
        values.view(torch.int32).copy_(bits)

    on_host = Overlay(torch, distributed=Overlay(torch.distributed, all_reduce=all_reduce))
    with swapped(swift.megatron.trainers.base, torch=on_host, get_current_device=lambda: 'cpu'):
        return original(self, _with_the_logs_names(metrics, self.args.metric_for_best_model))


def _with_the_logs_names(metrics: Json | None, wanted: str) -> Json | None:
    if not metrics or not is_last_rank():  # the rank that chooses
        return metrics
    both = {**{f'eval_{name}': value for name, value in metrics.items()}, **metrics}
    if wanted not in both:
        warn_once(f'No best checkpoint is chosen: --metric_for_best_model {wanted} is none of {", ".join(metrics)}.')
    return both
