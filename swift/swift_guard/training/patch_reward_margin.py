from swift_guard.patching import Overlay, Patch
from swift_guard.upstream import Model, Original, T, Trainer

_TRAINER = 'swift.megatron.trainers.reward_trainer:MegatronRewardTrainer'
PATCH = Patch(
    group='crashes',
    fault="A reward model's `margin` column is passed to the model instead of the loss alone, and the job crashes.",
    retire_when='ms-swift takes it out of the batch first.',
    contract={'GPTModel.forward': 'The function does not get the `margin` column.'},
    # Before ms-swift 4.5.3 the loss pairs the margins with the wrong rewards, so there the crash is the lesser harm.
    fault_in={_TRAINER: 'loss_func'},
)


class _WithoutMargin(Overlay):
    def __call__(self, *args: object, margin: object = None, **inputs: object) -> object:
        return super().__call__(*args, **inputs)


@PATCH.wraps(f'{_TRAINER}.forward_step')
def keep_it_for_the_loss(original: Original[T], self: Trainer, data_iterator: object, model: Model) -> T:
    return original(self, data_iterator, _WithoutMargin(model))
