from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from swift_guard.common import run_state
from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Model, Original, Trainer, torch

PATCH = Patch(
    group='results',
    fault='With LoRA the reference runs in training mode: its MTP loss is added to the logged one, and a reference '
    "adapter's output gets dropout.",
    retire_when='ms-swift runs a LoRA reference in evaluation mode, as it does a full one.',
    contract={
        'null_ref_context': 'Inside the context, the dropout and MTP modules of a LoRA model are in evaluation mode.'
    },
    changes_numbers='A LoRA reference runs without dropout, and without its MTP loss.',
    fault_in={'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer': 'null_ref_context'},
    swaps={'torch.nn.modules.module:Module': 'training?'},
)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer.null_ref_context')
@contextmanager
def in_evaluation_mode(original: Original[AbstractContextManager[list[Model]]], self: Trainer) -> Iterator[list[Model]]:
    with original(self) as models, ExitStack() as stack:
        if self.args.tuner_type != 'full':
            state = run_state.of(self)
            if state.mode_dependent_modules is None:
                state.mode_dependent_modules = _mode_dependent(models)
            for module in state.mode_dependent_modules:
                stack.enter_context(swapped(module, training=False))
        yield models


def _mode_dependent(models: list[Model]) -> list[Model]:
    """Not every module: attention would switch to an inference kernel, which rounds differently."""
    modules = (module for model in models for module in model.modules())
    return [each for each in modules if isinstance(each, torch.nn.Dropout) or getattr(each, 'mtp_process', False)]
