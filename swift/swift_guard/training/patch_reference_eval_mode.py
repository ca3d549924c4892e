"""reference-eval-mode: run the reference of a LoRA job without dropout and without its MTP loss.

Upstream: with LoRA, the reference is the policy model itself, with its adapter switched off or replaced.
`MegatronRLHFTrainer.null_ref_context` switches the adapter, but leaves the model in training mode.

Problem: a reference adapter gets dropout, so the reference's log-probabilities are random. The reference's forward pass
also adds its MTP loss to the log, which then shows twice the true value.

Fix: inside that context, put the dropout and MTP modules into evaluation mode. The other modules stay in training mode,
because attention would switch to an inference kernel, which rounds differently from the policy's kernel.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from swift_guard.audit.facts import JobFacts
from swift_guard.common import run_state
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.training import reference
from swift_guard.upstream import Model, Original, Trainer, torch

PATCH = Patch(
    group='results',
    fault='With LoRA the reference runs in training mode. Its MTP loss is added to the logged MTP loss, and dropout '
    'is applied to a reference adapter.',
    retire_when='ms-swift runs a LoRA reference in evaluation mode, as it does in full training.',
    contract={
        'null_ref_context': 'Inside the context, the dropout and MTP modules of a LoRA model are in evaluation mode.'
    },
    changes_numbers='A LoRA reference runs without dropout, and without its MTP loss.',
    fault_in={'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer': 'null_ref_context'},
    swaps={'torch.nn.modules.module:Module': 'training?'},
)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer.null_ref_context')
@contextmanager
def use_evaluation_mode(
    original: Original[AbstractContextManager[list[Model]]], self: Trainer
) -> Iterator[list[Model]]:
    """Keep the dropout and MTP modules in evaluation mode while `null_ref_context` runs the LoRA reference."""
    with original(self) as models, ExitStack() as stack:
        if self.args.tuner_type != 'full':
            # This runs for every micro-batch, so search the model only once.
            state = run_state.of(self)
            if state.mode_dependent_modules is None:
                state.mode_dependent_modules = _dropout_and_mtp_modules(models)
            for module in state.mode_dependent_modules:
                stack.enter_context(swapped(module, training=False))
        yield models


def _dropout_and_mtp_modules(models: list[Model]) -> list[Model]:
    modules = []
    for model in models:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout) or getattr(module, 'mtp_process', False):
                modules.append(module)
    return modules


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO or KTO with LoRA and MTP',
        consequence="The logged MTP loss includes the reference's MTP loss, so it is about twice the true value.",
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="this job's logged MTP loss",
    )
)
def logged_mtp_loss_is_doubled(job: JobFacts) -> str | None:
    if job['rlhf_type'] not in reference.METHODS or not job.is_lora or not job['mtp_num_layers']:
        return None
    return f'The job trains LoRA with --rlhf_type {job["rlhf_type"]} and --mtp_num_layers {job["mtp_num_layers"]}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO or KTO with a reference adapter, and a `--lora_dropout` above 0 (default 0.05)',
        consequence='The reference runs with dropout, which adds noise to every reward.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's reference, which would run with dropout",
        releases=Versions('ms-swift', '4.5'),  # Earlier releases do not load a reference adapter.
    )
)
def reference_adapter_gets_dropout(job: JobFacts) -> str | None:
    if job['rlhf_type'] not in reference.METHODS or job['reference_free'] or not job['lora_dropout']:
        return None
    if not job['ref_adapters'] and not job['mcore_ref_adapter']:
        return None
    # Where the policy's adapter ignores --lora_dropout (see `lora-flags`), a second adapter still gets it.
    return f'The job has a reference adapter, and --lora_dropout {job["lora_dropout"]}.'
