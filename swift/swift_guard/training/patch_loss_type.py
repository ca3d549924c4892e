"""loss-type: make DPO train with the loss that `--loss_type` names, and refuse unknown names.

Upstream: `MegatronDPOTrainer.loss_func` calls `DPOTrainer.dpo_loss` without its `loss_type` argument, whose default is
`sigmoid`. Nothing checks the values of `--loss_type` and `--f_divergence_type`.

Problem: DPO trains with the sigmoid loss whatever the flag says, and gives no warning. A mistyped `--f_divergence_type`
acts like the default. KTO crashes in its first step with an UnboundLocalError if it does not know the type.

Fix: pass the type on, together with the extra inputs that some types need (see dpo_losses.py). Check both flags when
the job starts.
"""

import math
from collections.abc import Callable
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, user_code
from swift_guard.run import launch_log
from swift_guard.training import dpo_first_step, dpo_losses
from swift_guard.upstream import Arguments, Original, PackedSeqParams, T, Tensor, Trainer

_DPO = 'swift.megatron.trainers.dpo_trainer'

PATCH = Patch(
    group='results',
    fault='DPO trains with the sigmoid loss whatever `--loss_type` says, and treats a mistyped `--f_divergence_type` '
    'as the default. KTO crashes in its first step on a loss type that it does not know.',
    report='https://github.com/modelscope/ms-swift/pull/10167',
    retire_when="ms-swift's Megatron DPO passes the loss type on, with the inputs that each type needs.",
    contract={'dpo_loss': "Upstream's call gets the `loss_type`. A call that names a type itself is not changed."},
    stops_job='`--loss_type` or `--f_divergence_type` is unknown.',
    changes_numbers='DPO trains with the `--loss_type` that was given.',
    fault_in={f'{_DPO}:MegatronDPOTrainer': 'loss_func', 'swift.rlhf_trainers.dpo_trainer:DPOTrainer': 'dpo_loss'},
    needs={_DPO: 'DummyDPOTrainer', 'swift.megatron.trainers.kto_trainer': 'MegatronKTOTrainer DummyKTOTrainer'},
)

DPO_LOSSES = (
    'sigmoid', 'robust', 'exo_pair', 'hinge', 'ipo', 'bco_pair', 'sppo_hard', 'nca_pair', 'aot', 'aot_unpaired',
    'apo_zero', 'apo_down', 'discopop', 'sft',
)  # fmt: skip
_LOSSES_THAT_NEED_LENGTHS = ('ipo', 'sft')

# --rlhf_type -> flag -> the values that upstream's loss function implements.
_VALID_VALUES: dict[str, dict[str, tuple[str, ...]]] = {
    'dpo': {'loss_type': DPO_LOSSES, 'f_divergence_type': ('reverse_kl', 'js_divergence', 'alpha_divergence')},
    'kto': {'loss_type': ('kto', 'apo_zero_unpaired')},
}


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def check_loss_flags(original: Original[None], self: Arguments) -> None:
    """Raise if a flag names an unknown loss. A plugin that replaces the loss function may use names of its own."""
    original(self)
    method = self.rlhf_type or ''
    for flag, valid_values in _VALID_VALUES.get(method, {}).items():
        value = getattr(self, flag)
        if value not in valid_values and not _plugin_replaces_loss(method):
            raise SwiftGuardError(
                f'{method.upper()} has no --{flag} {value!r}.{settings.did_you_mean(value, valid_values)} '
                f'Use one of: {", ".join(valid_values)}.'
            )
    if self.rlhf_type == 'dpo' and is_rank_zero():
        _warn_of_limitations(self)


def _plugin_replaces_loss(method: str) -> bool:
    """Return whether a user's code takes part in the loss of this method, which is 'dpo' or 'kto'."""
    from swift.megatron.trainers import dpo_trainer, kto_trainer

    loss_functions: dict[str, list[Callable[..., object]]] = {
        'dpo': [dpo_trainer.MegatronDPOTrainer.loss_func, dpo_trainer.DummyDPOTrainer.dpo_loss],
        'kto': [kto_trainer.MegatronKTOTrainer.loss_func, kto_trainer.DummyKTOTrainer.kto_loss],
    }
    for function in loss_functions[method]:
        for file in user_code.files_of(function):
            if not user_code.is_known(file):
                return True
    return False


def _warn_of_limitations(args: Arguments) -> None:
    """Warn if the DPO loss will not do what its name suggests in this job."""
    if args.loss_type in ('aot', 'aot_unpaired') and args.micro_batch_size == 1 and not args.packing:
        logger.warning(
            f'--loss_type {args.loss_type} sorts the pairs within a micro-batch, so with one pair it equals the '
            'sigmoid loss. Increase --micro_batch_size.'
        )
    if args.loss_type == 'bco_pair' and not args.finetune:
        logger.warning(
            '--loss_type bco_pair uses a running mean of the reward, which checkpoints do not save. The mean starts '
            "again at this resume, so the losses will differ from an uninterrupted run's."
        )


@PATCH.wraps(f'{_DPO}:MegatronDPOTrainer.loss_func')
def record_response_lengths(
    original: Original[T], self: Trainer, output_tensor: Tensor, *, labels: Tensor, packed_seq_params: PackedSeqParams
) -> T:
    """Count the response lengths here, where the labels are known. `pass_loss_type` below uses them."""
    state = run_state.of(self.dummy_dpo_trainer)
    state.counts_response_lengths = True
    if self.args.loss_type in _LOSSES_THAT_NEED_LENGTHS:
        state.response_lengths = dpo_losses.response_lengths(labels, packed_seq_params)
    else:
        state.response_lengths = None
    return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)


@PATCH.wraps('swift.rlhf_trainers.dpo_trainer:DPOTrainer.dpo_loss')
def pass_loss_type(original: Original[T], self: Any, *logps: Tensor, **kwargs: object) -> T:
    """Add the loss type to the Megatron trainer's call.

    `swift rlhf` uses this function too. Its calls, and those of a plugin that names a type itself, are not changed.
    """
    state = run_state.peek(self)
    has_only_logps = len(logps) == 4 and not kwargs
    if has_only_logps and state.counts_response_lengths and self.loss_type in DPO_LOSSES:
        return dpo_losses.compute(original, self, list(logps), state.response_lengths)
    return original(self, *logps, **kwargs)


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO with a `--loss_type` other than `sigmoid`',
        consequence='The job trains with the sigmoid loss, and not with the loss that `--loss_type` names.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The model is a correct result of DPO with the sigmoid loss. To continue the run unchanged, resume with '
        '`--loss_type sigmoid`.',
        corrects="this job's DPO loss",
    )
)
def dpo_trains_with_the_sigmoid_loss(job: JobFacts) -> str | Possibly | None:
    if job['rlhf_type'] != 'dpo' or _equals_sigmoid_loss(job):
        return None
    evidence = f'The job has --loss_type {job["loss_type"]!s:.40}.'

    first_loss = _first_loss_of_equal_models(job)
    if first_loss is not None and not job.had_on(PATCH.name):
        if abs(first_loss - math.log(2)) > dpo_first_step.LOSS_TOLERANCE:  # A plugin or a fork has changed the loss.
            return None
        evidence += f' The first loss is {first_loss:.4f}, which is where the sigmoid loss starts.'

    if job['loss_type'] in DPO_LOSSES:
        return evidence
    return _unless_a_plugin_knows_the_name(job, evidence)


def _equals_sigmoid_loss(job: JobFacts) -> bool:
    """Return whether the loss that the job names is the sigmoid loss, at least under this job's other flags."""
    if job['loss_type'] == 'robust':
        return not job['label_smoothing']
    if job['loss_type'] in ('aot', 'aot_unpaired'):  # These sort a micro-batch, and use the plain log-ratios.
        has_one_pair = job['micro_batch_size'] == 1 and not job['packing']
        return has_one_pair and not job['reference_free'] and job['f_divergence_type'] in (None, 'reverse_kl')
    return job['loss_type'] in (None, 'sigmoid')


def _first_loss_of_equal_models(job: JobFacts) -> float | None:
    """Return the logged loss of step 1, if the sigmoid loss would be ln 2 there."""
    if job.is_resume or job['rpo_alpha'] or job['reference_free']:
        return None
    step = launch_log.first_step(job.outputs.folder)
    if step is None or step.number('rewards/chosen') != 0 or step.number('rewards/rejected') != 0:
        return None
    return step.number('loss')


def _unless_a_plugin_knows_the_name(job: JobFacts, evidence: str) -> str | Possibly | None:
    """Weaken the evidence about a name that upstream does not know, because a plugin may implement that name."""
    if job.had_on(PATCH.name):  # The patch lets such a job start only if a plugin replaces the loss.
        return None
    if job['external_plugins']:
        return Possibly(f'{evidence} The job is affected unless one of its plugins implements that name.')
    return evidence


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO with an `--f_divergence_type` other than `reverse_kl`, `js_divergence` or `alpha_divergence`',
        consequence='The job trains with `reverse_kl`, because ms-swift does not know the name.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The patch stops such a job at its start, so correct the name first. If you meant `reverse_kl`, the run '
        'is correct.',
        corrects='an unknown `--f_divergence_type`, by stopping the job',
    )
)
def unknown_divergence_acts_as_the_default(job: JobFacts) -> str | Possibly | None:
    name = job['f_divergence_type']
    if job['rlhf_type'] != 'dpo' or name is None or name in _VALID_VALUES['dpo']['f_divergence_type']:
        return None
    return _unless_a_plugin_knows_the_name(job, f'The job has --f_divergence_type {name!s:.40}.')
