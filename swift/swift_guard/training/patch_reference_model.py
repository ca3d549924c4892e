"""reference-model: make the model that training started from the reference of DPO and KTO.

Upstream: unless a flag names a reference, `MegatronRLHFTrainer.prepare_model` loads it from `--model`. With LoRA, the
reference is the base model without any adapter.

Problem: if the SFT weights come from `--mcore_model`, `--adapters` or `--mcore_adapter`, the reference is the model
before SFT. After a resume with `--model CHECKPOINT`, the reference is that checkpoint itself. The job optimises another
objective than the user intended, and gives no warning.

Fix: work out the right reference (see reference.py), and name it in upstream's own flags. Record it in each checkpoint,
so that a resume uses the same one.
"""

import copy
from dataclasses import asdict

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events
from swift_guard.run import completion, record, resume
from swift_guard.training import reference, wrong_reference
from swift_guard.upstream import Arguments, Model, Optimizer, Original, T, Trainer

PATCH = Patch(
    group='results',
    fault='DPO and KTO use the wrong reference, without a warning. With `--mcore_model` or `--adapters` it is the '
    'model before SFT, and after a resume it is the checkpoint itself.',
    retire_when='ms-swift uses the model that training started from as the reference, also after a resume.',
    contract={
        'load_mcore_checkpoint': 'When it loads the reference, the function gets a copy of the arguments in which '
        '`finetune` is true.'
    },
    stops_job='The reference that a resumed run began with is missing or has changed.',
    changes_numbers='The reference of DPO and KTO, after SFT or a resume.',
    fault_in={'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer': 'prepare_model _load_checkpoint'},
)


@PATCH.wraps('swift.megatron.arguments.rlhf_args:MegatronRLHFArguments.__post_init__')
def set_reference_flag(original: Original[None], self: Arguments) -> None:
    """Set a flag such as --ref_model to the reference model, so that unpatched ms-swift finds it in args.json too."""
    # An automatic resume chooses its checkpoint inside `original`. Unless the command names the reference, it must skip
    # a checkpoint whose record of the reference is damaged.
    if self.rlhf_type in reference.METHODS and not reference.named_by_flags(vars(self)):
        with resume.also_checking(reference.find_damage):
            original(self)
    else:
        original(self)

    if self.rlhf_type not in reference.METHODS:
        return
    chosen = reference.resolve(vars(self))
    if not chosen.flag or reference.named_by_flags(vars(self)):
        return
    if chosen.flag == 'ref_adapters':  # Only this flag takes a list.
        setattr(self, chosen.flag, [chosen.path])
    else:
        setattr(self, chosen.flag, chosen.path)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer.prepare_model')
def record_reference(original: Original[None], self: Trainer) -> None:
    """Log which model is the reference, write that to swift_guard.json, and remember it for each checkpoint."""
    original(self)
    if self.args.rlhf_type not in reference.METHODS:
        return
    chosen = reference.resolve(vars(self.args))
    run_state.of(self).reference = chosen
    record.write(self.args.output_dir, reference=asdict(chosen))
    if is_rank_zero():
        logger.info(f'The {self.args.rlhf_type.upper()} reference is {chosen}.')


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def load_only_reference_weights(
    original: Original[T],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    opt_param_scheduler: object = None,
    load_arg: str = 'mcore_model',
    **kwargs: object,
) -> T:
    """Load nothing but the weights from a reference's checkpoint.

    In a resumed run, upstream would also take that checkpoint's data position and random state, and would require its
    parallel layout.
    """
    if load_arg in ('mcore_ref_model', 'mcore_ref_adapter'):
        args = copy.copy(args)
        args.finetune = True
    return original(args, ddp_models, optimizer, opt_param_scheduler, load_arg, **kwargs)


@PATCH.acts(events.SAVE.before)
def save_reference_file(call: events.TrainerCall) -> None:
    """Record the reference in the checkpoint before the weights, so that no complete checkpoint lacks the record."""
    trainer = call.trainer
    chosen = run_state.of(trainer).reference
    if is_rank_zero() and chosen:
        chosen.save(completion.folder_of(trainer.args.output_dir, trainer.state.iteration))


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO or KTO that started from `--adapters` or `--mcore_adapter`, or full training from an `--mcore_model` '
        'with other weights than `--model`, and no flag that names the reference',
        consequence='The reference is the model before SFT, and not the model that training starts from. The job '
        'optimises another objective than was intended.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The patch needs ms-swift 4.5.3 or newer. If you meant the model before SFT to be the reference, the '
        'run is correct.',
        corrects="this job's reference model",
    )
)
def reference_is_the_model_before_sft(job: JobFacts) -> str | Possibly | None:
    if not wrong_reference.uses_reference(job):
        return None
    return wrong_reference.before_sft(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='A resume of DPO or KTO from `--model CHECKPOINT`, or a resume whose flags do not name the reference that '
        'the first launch had',
        consequence='The reference changes at the resume, so the remaining steps optimise another objective.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='It is enough to repeat the resume, from the same checkpoint. With LoRA, resume from the adapter, and '
        'not from the merged model.',
        corrects="this job's reference model after the resume",
    )
)
def resume_changes_the_reference(job: JobFacts) -> str | Possibly | None:
    if not wrong_reference.uses_reference(job) or not job.is_resume:
        return None
    return wrong_reference.changed_by_resume(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO or KTO with `--ref_adapters`',
        consequence='The reference adapter is not loaded, so the reference is the base model.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Upgrade ms-swift to 4.5.3 or newer, and train again. The patch does not correct older releases.',
        corrects=None,
        releases=wrong_reference.WITHOUT_REFERENCE_ADAPTERS,
    )
)
def reference_adapter_is_not_loaded(job: JobFacts) -> str | Possibly | None:
    if not wrong_reference.uses_reference(job):
        return None
    return wrong_reference.adapter_not_loaded(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='A first DPO loss far from 0.6931, or first DPO or KTO rewards far from 0, although the flags give the '
        'reference and the policy the same weights',
        consequence='The reference differs from the model that training starts from, for a reason that the flags do '
        'not show.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice="Check your plugins, and check that the reference's checkpoint has all weights. Then train again. The "
        'first loss is 0.6931 only with the default loss and without `--rpo_alpha`. Dropout, new tokens and '
        '`--reference_free` change both the loss and the rewards.',
        corrects=None,
    )
)
def reference_differs_in_the_first_step(job: JobFacts) -> str | Possibly | None:
    if not wrong_reference.uses_reference(job) or job.is_resume:
        return None
    return wrong_reference.unexplained_mismatch(job)
