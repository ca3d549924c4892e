"""attention-errors: add the backend, the inputs and a remedy to an error from an attention kernel.

Upstream: the trainer's `run_train_step` (`train_step` in older releases) lets a kernel's exception pass unchanged.

Problem: the exception comes from native code. The user sees only a text such as `ValueError: basic_string::_M_create`,
which does not say which backend failed, on which inputs, or what to try next.

Fix: raise a `SwiftGuardError` that says this, with the kernel's exception as its cause. Other exceptions pass
unchanged. The step is never retried: device memory may be corrupt, and the other ranks already wait in a collective.
"""

from swift_guard.attention.kernel_errors import explain
from swift_guard.cluster.identity import rank_name
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Original, T, Trainer

PATCH = Patch(
    group='core',
    fault='When an attention kernel fails in native code, the error does not name the backend, the inputs or a remedy.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine adds this information to the error itself.',
    contract={
        'run_train_step': "An attention kernel's error is raised as a `SwiftGuardError`, with the original error as "
        'its cause.'
    },
)


# This wraps the step and not the attention layer, because autograd calls the backward kernel outside of any layer.
@PATCH.first_of().wraps(f'{TRAINER}.run_train_step', f'{TRAINER}.train_step')
def explain_kernel_failure(original: Original[T], self: Trainer, *args: object, **kwargs: object) -> T:
    """Run the step, and replace an attention kernel's exception with one that explains it."""
    step = self.state.iteration + 1
    try:
        return original(self, *args, **kwargs)
    except Exception as error:
        explanation = explain(error)
        if explanation is None:
            raise
        raise SwiftGuardError(f'Step {step}, {rank_name()}: {explanation}') from error
