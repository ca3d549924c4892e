"""Tell from a job's files whether unpatched ms-swift gives its DPO or KTO training the wrong reference.

Unless a flag names a reference, unpatched ms-swift loads `--model`, or with LoRA switches the adapter off. The flags
say whether that can be wrong, and the log's first step says whether it was.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import Outputs, SavedFolder
from swift_guard.audit.unknown import Unknown
from swift_guard.patching import Possibly, Versions
from swift_guard.run import launch_log
from swift_guard.training import dpo_first_step, reference
from swift_guard.training.reference import Weights

# These releases load --ref_adapters into the list of reference models, which is empty in a LoRA job. With
# --mcore_ref_adapter they crash, which is no wrong result.
WITHOUT_REFERENCE_ADAPTERS = Versions('ms-swift', below='4.5')

_PATCH = 'reference-model'
_ADAPTER_FLAGS = ('adapters', 'mcore_adapter', 'ref_adapters', 'mcore_ref_adapter')
_REWARDS = ('rewards/chosen', 'rewards/rejected')
_ZERO_REWARD = 1e-6  # The log has 8 decimals, and the same weights in the same kernels give exactly 0.


class _FirstStep(NamedTuple):
    """What the log says about the policy and the reference before the first update."""

    largest_reward: float  # an absolute value
    mismatch: str | None  # a description of the values, if they are outside the tolerances

    @property
    def shows_equal_models(self) -> bool:
        return self.largest_reward < _ZERO_REWARD and not self.mismatch


def uses_reference(job: JobFacts) -> bool:
    return job['rlhf_type'] in reference.METHODS and not job['reference_free'] and not job.is_export


def before_sft(job: JobFacts) -> str | Possibly | None:
    """Return the evidence that training began from SFT weights, against the model before SFT."""
    first = _first_launch(job)
    if first is None or _named_by_user(job, first):
        return None
    if first is not job and reference.named_weights(first.flags):  # The reference was right until a resume.
        return None

    policy = reference.starting_weights(first.flags)
    if policy.flag == 'model' or (first.is_lora and policy.flag == 'mcore_model'):
        return None
    evidence = f'Training began from {policy}, and unpatched ms-swift takes {_unnamed_reference(first)} as reference.'
    differs = _differs_from_base(policy, first)

    step = None
    if not job.had_on(_PATCH):
        step = _first_step(first)
    if step and step.shows_equal_models:
        return None
    if step and step.mismatch and (differs or _has_comparable_models(first)):
        return f'{evidence} In the log, {step.mismatch}.'
    if step and not step.mismatch and differs:
        return Possibly(
            f'{evidence} The two are close, because the first rewards are at most {step.largest_reward:.2g}.'
        )
    if step and not step.mismatch:
        return None

    if differs is None:
        return Possibly(f'{evidence} The job is affected unless the first is only a conversion of the second.')
    return evidence if differs else None


def changed_by_resume(job: JobFacts) -> str | Possibly | None:
    """Return the evidence that this resume has another reference than the launches before it."""
    first = _first_launch(job)
    if first is job or _named_by_user(job, first):
        return None

    policy = reference.starting_weights(job.flags)
    actual = _unnamed_reference(job)
    if _is_same(policy, actual):
        return f'The job resumes from {policy}, and unpatched ms-swift takes that checkpoint itself as the reference.'

    evidence = f'The job resumes from {policy}, and unpatched ms-swift takes {actual} as the reference.'
    if first is None and job.had_on(_PATCH):
        first = job  # The patch has written the first launch's reference into this job's flags.
    if first is None:
        return Possibly(
            f'{evidence} The flags of the first launch are gone. The job is affected if that launch had another '
            'reference, or started from other weights.'
        )

    earlier = reference.named_weights(first.flags)
    if earlier is None or (first.is_lora and earlier.flag == 'ref_model'):
        earlier = _unnamed_reference(first)
    differs = _differs_from_base(earlier, job)
    if differs is None and earlier.flag == 'ref_model' and Path(earlier.path).name != Path(actual.path).name:
        differs = True  # This flag names no conversion, and a model that has only been moved keeps its name.
    evidence += f' The first launch had {earlier}.'
    if differs is None:
        return Possibly(f'{evidence} The job is affected unless the two have the same weights.')
    return evidence if differs else None


def adapter_not_loaded(job: JobFacts) -> str | None:
    """Return the evidence that the job has `--ref_adapters`. The caller checks the release of ms-swift."""
    named = reference.named_weights(job.flags)
    if named is None or named.flag != 'ref_adapters':
        return None
    evidence = f'The job has {named}.'

    step = None
    if not job.is_resume and _is_same(named, reference.starting_weights(job.flags)):
        step = _first_step(job)
    if step and step.shows_equal_models:
        return None
    if step and step.mismatch:
        return f'{evidence} In the log, {step.mismatch}.'
    return evidence


def unexplained_mismatch(job: JobFacts) -> str | Possibly | None:
    """Return the first step's values if they are wrong, although the flags give both models the same weights."""
    policy = reference.starting_weights(job.flags)
    named = reference.named_weights(job.flags)
    if named is None or (job.is_lora and named.flag == 'ref_model'):
        named = _unnamed_reference(job)
    if not _is_same(named, policy):
        return None

    step = _first_step(job)
    if step is None or not step.mismatch or not _has_comparable_models(job):
        return None
    if named.flag == 'ref_adapters' and job.releases.within(WITHOUT_REFERENCE_ADAPTERS):
        return None  # `adapter_not_loaded` gives the reason.

    evidence = f'The policy and the reference should both be {policy.path:.300}, but {step.mismatch}.'
    if job['external_plugins'] or job['fp8_format'] or job['fp4_format']:
        return Possibly(f'{evidence} A plugin with its own loss, or rounding in FP8 or FP4, can give such values too.')
    return evidence


def _first_launch(job: JobFacts) -> JobFacts | None:
    """Return the launch that chose the reference, which is the job itself unless it resumes DPO or KTO.

    Return None if the checkpoints that lead back to that launch are gone.
    """
    if not job.is_resume:
        return job
    flags, checkpoint = reference.first_launch(job.flags)
    launch = job
    if checkpoint:
        launch = replace(job, flags=flags, outputs=Outputs(checkpoint), record={})
    if not launch.is_resume or (checkpoint and reference.named_weights(flags)):
        return launch

    source = SavedFolder(Path(reference.starting_weights(flags).path))
    if source.flags.get('rlhf_type') in reference.METHODS:  # The checkpoints form a circle.
        return None
    if source.flags or (source.step is None and not _began_after_step_1(launch)):
        return launch  # The job has `--finetune false`, but starts from an SFT checkpoint or from a plain model.

    # Rotation deletes old checkpoints, but their run's folder still has the flags, unless a resume has replaced them.
    run = SavedFolder(source.path.parent)
    if run.flags.get('rlhf_type') in reference.METHODS and run.flags.get('finetune'):
        return replace(job, flags=run.flags, outputs=Outputs(run.path), record={})
    return None


def _began_after_step_1(job: JobFacts) -> bool:
    steps = job.outputs.first_steps
    return bool(steps) and steps[0].step > 1


def _named_by_user(job: JobFacts, first: JobFacts | None) -> bool:
    """Return whether the job's command names its reference. The patch sets the same flags before they are saved."""
    named = reference.named_weights(job.flags)
    if named is None:
        return False
    if not job.had_on(_PATCH) or (job.is_lora and named.flag == 'ref_model'):
        return True
    if first is None:
        return False
    chosen_by_patch = reference.starting_weights(first.flags)
    if first is not job:
        chosen_by_patch = reference.named_weights(first.flags) or chosen_by_patch
    if chosen_by_patch.flag == 'model' and named.path == first['model_dir']:  # The folder of a model from a hub.
        return False
    return not _is_same(named, chosen_by_patch)


def _unnamed_reference(job: JobFacts) -> Weights:
    """Return the weights that unpatched ms-swift takes as the reference if no flag names one."""
    if job.is_lora and job['mcore_model']:
        return Weights('mcore_model', job['mcore_model'])
    return Weights('model', job['model'] or '')


def _differs_from_base(weights: Weights, job: JobFacts) -> bool | None:
    """Return whether these weights differ from the job's unnamed reference, or None if no file tells."""
    if weights.flag in _ADAPTER_FLAGS:
        return True
    base = _unnamed_reference(job)
    base_paths = [base.path]
    if base.flag == 'model' and job['model_dir']:  # The folder of a model from a hub.
        base_paths.append(job['model_dir'])
    base_paths = list(map(os.path.realpath, base_paths))
    if os.path.realpath(weights.path) in base_paths:
        return False

    folder = SavedFolder(Path(weights.path))
    flags = folder.flags
    sources = [os.path.realpath(flags[name]) for name in ('model', 'model_dir') if flags.get(name)]
    comes_from_base = any(source in base_paths for source in sources)
    if flags.get('to_mcore'):
        if flags.get('mcore_model') or not comes_from_base:
            return None
        return bool(flags.get('adapters') or flags.get('mcore_adapter'))  # A conversion can merge an adapter.
    if comes_from_base:
        return True

    # An export has the args.json of its checkpoint, so a base model with the same flags may be such an export.
    base_folder = SavedFolder(Path(base.path))
    if flags and flags == base_folder.flags:
        return None
    is_checkpoint = bool(flags) or folder.step is not None
    if is_checkpoint and 'checkpoint' not in base_folder.path.name:
        return True
    return None


def _is_same(first: Weights, second: Weights) -> bool:
    return os.path.realpath(first.path) == os.path.realpath(second.path)


def _has_comparable_models(job: JobFacts) -> bool:
    """Return whether a policy and a reference with the same weights give the same output in the first step."""
    if job['new_special_tokens'] or job['attention_dropout'] or job['hidden_dropout']:
        return False
    # A new adapter's output is 0, so LoRA's dropout matters only in a trained one.
    if (job['adapters'] or job['mcore_adapter']) and job['lora_dropout']:
        return False
    try:
        return not job.model.value('attention_dropout') and not job.model.value('hidden_dropout')
    except Unknown:  # Hardly any language model is published with dropout.
        return True


def _first_step(launch: JobFacts) -> _FirstStep | None:
    """Read step 1 from the log of this launch, or of the run that holds this checkpoint."""
    folder = launch.outputs.folder
    step = launch_log.first_step(folder)
    if step is None and folder and SavedFolder(folder.parent).flags == launch.flags:
        step = launch_log.first_step(folder.parent)
    if step is None:
        return None

    loss = step.number('loss')
    rewards = [step.number(name) for name in _REWARDS]
    if loss is None or rewards == [None, None]:
        return None
    chosen, rejected = (reward or 0.0 for reward in rewards)  # A step of KTO can lack one kind of response.

    # A reward is beta * (the policy's log-probability - the reference's), and no log-probability is above 0.
    policy_logp = step.number('logps/chosen')
    if policy_logp is not None and launch['beta'] and policy_logp - chosen / launch['beta'] > 0:
        return None  # A user's own loss function has logged something else as the reward.

    is_sigmoid = launch['rlhf_type'] == 'dpo' and launch['loss_type'] in (None, 'sigmoid')
    mismatch = dpo_first_step.describe_wrong_values(loss, chosen, rejected, is_sigmoid and not launch['rpo_alpha'])
    return _FirstStep(max(abs(chosen), abs(rejected)), mismatch)
