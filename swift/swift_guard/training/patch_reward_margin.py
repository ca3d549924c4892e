"""reward-margin: keep a reward dataset's `margin` column out of the model's forward pass.

Upstream: `MegatronRewardTrainer.forward_step` passes the entire batch both to the model and to the loss function.

Problem: only the loss function knows `margin`. The job crashes with "unexpected keyword argument 'margin'".

Fix: give `forward_step` a view of the model that drops this argument. The loss function still gets it.
"""

from swift_guard.patching import Overlay, Patch
from swift_guard.upstream import Model, Original, T, Trainer

_TRAINER = 'swift.megatron.trainers.reward_trainer:MegatronRewardTrainer'

PATCH = Patch(
    group='crashes',
    fault="A reward dataset's `margin` column is meant for the loss, but is also passed to the model, which crashes.",
    retire_when='ms-swift removes the column from the batch before it calls the model.',
    contract={'GPTModel.forward': 'The function does not get the `margin` column.'},
    # Before ms-swift 4.5.3, the loss function pairs the margins with the wrong rewards. A crash is better than a wrong
    # result, so the patch applies only where the loss function is known to be right.
    fault_in={_TRAINER: 'loss_func'},
)


class _ModelWithoutMargin(Overlay):
    """A view of a model that ignores the `margin` argument when it is called."""

    def __call__(self, *args: object, margin: object = None, **inputs: object) -> object:
        return super().__call__(*args, **inputs)


@PATCH.wraps(f'{_TRAINER}.forward_step')
def hide_margin_from_model(original: Original[T], self: Trainer, data_iterator: object, model: Model) -> T:
    return original(self, data_iterator, _ModelWithoutMargin(model))
