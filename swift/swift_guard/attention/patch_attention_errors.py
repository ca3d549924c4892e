from swift_guard.attention.failures import explain
from swift_guard.cluster.identity import rank_name
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Original, T, Trainer

PATCH = Patch(
    group='core',
    fault='A native failure inside an attention kernel names neither the backend, its inputs nor a remedy.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine adds this context itself.',
    contract={
        'run_train_step': "An attention kernel's error is raised as a `SwiftGuardError`, with the original as its "
        'cause.'
    },
)


# Around the whole step, because the backward kernel is called by autograd and not by any attention layer.
@PATCH.first_of().wraps(f'{TRAINER}.run_train_step', f'{TRAINER}.train_step')
def explain_kernel_failure(original: Original[T], self: Trainer, *args: object, **kwargs: object) -> T:
    step = self.state.iteration + 1
    try:
        return original(self, *args, **kwargs)
    except Exception as error:
        if explanation := explain(error):
            raise SwiftGuardError(f'Step {step}, {rank_name()}: {explanation}') from error
        raise
