"""Compare what Megatron has computed and saved with transformers, and describe each difference.

Start reading at `compare`, which runs in a fork.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from swift_guard.preflight.processes import Failure
from swift_guard.preflight.rehearsal import comparison
from swift_guard.preflight.rehearsal.transformers_check import config_search, lora, reference_loss, reference_model
from swift_guard.preflight.rehearsal.transformers_check.aux_reference import AuxLosses, NotComputable
from swift_guard.preflight.rehearsal.transformers_check.compared_job import STEP_SIZE
from swift_guard.preflight.rehearsal.transformers_check.megatron_step import MegatronStep
from swift_guard.upstream import Config, Model, Tensors, torch

_FROZEN_TOLERANCE = 1e-6  # absolute. A norm that Megatron stores as `weight - 1` is rounded when it is saved


class Folders(NamedTuple):
    """The files before and after the compared step."""

    start_model: Path
    saved_model: Path  # for a LoRA job, the merged copy
    start_adapter: Path | None = None
    saved_adapter: Path | None = None


@dataclass
class Findings:
    """The result of comparing one step with transformers. Each text consists of full sentences."""

    faults: list[str] = field(default_factory=list)  # Megatron trains or saves another model
    warnings: list[str] = field(default_factory=list)  # the model is right, but a saved file is not fit for every use
    obstacle: str | None = None  # why nothing could be compared
    compared_weights: int = 0
    largest_error: float = 0.0  # relative, among the loss and the gradients
    # Whether the fault may be due to chance: a token whose scores for two experts are equal up to rounding.
    may_be_a_tie: bool = False
    # The step's auxiliary losses, if they may be the cause of the fault or of the obstacle.
    suspected_aux_losses: AuxLosses | None = None
    # These two are copied from the `MegatronStep`.
    has_router_biases: bool = False
    user_code: str | None = None


def compare(folders: Folders, step: MegatronStep, tolerance: float) -> Findings:
    """Compare the step's loss, its gradients and its saved files with transformers."""
    # Users load the saved config, so it decides what the reference computes.
    config = reference_model.read_config(folders.saved_model)
    saved = reference_model.load(config, reference_model.read_tensors(folders.saved_model))
    if saved.random_weights:
        fault = (
            f'The saved model lacks {first_and_count(saved.random_weights)}, or has it in another shape, so '
            'transformers would draw it at random.'
        )
        return Findings(faults=[fault, *step.known_causes])

    weights = _Weights(
        start_tensors=reference_model.read_tensors(folders.start_model),
        saved=saved.model.state_dict(),
        trained=_trained_by_parameter_name(config, step),
    )
    model = model_before_step(config, weights.start_tensors, folders.start_adapter)
    try:
        findings = _compare_step(config, model, folders, weights, step, tolerance)
    except NotComputable as reason:
        return Findings(obstacle=str(reason), suspected_aux_losses=step.aux_losses)
    if findings.faults:
        return findings

    if folders.saved_adapter:
        _compare_adapter(findings, config, folders.saved_adapter, weights, tolerance)
    else:
        findings.faults += _changed_frozen_weights(model.state_dict(), weights)
    findings.warnings += _missing_metadata(folders)
    return findings


def model_before_step(config: Config, start_tensors: Tensors, start_adapter: Path | None) -> Model:
    """Return the model that the step starts from. In a LoRA job, the adapter is merged into it."""
    if start_adapter:
        return lora.Adapter(start_adapter).merged_model(config, start_tensors)
    return reference_model.load(config, start_tensors).model


class _Weights(NamedTuple):
    """The tensors that stay the same for every config that is tried."""

    start_tensors: Tensors  # by checkpoint name
    saved: Tensors  # by parameter name. For a LoRA job, those of the merged copy
    trained: Tensors  # `MegatronStep.trained`, by parameter name


class _StepErrors(NamedTuple):
    reference_loss: float
    loss: float  # the relative error of the loss
    by_weight: dict[str, float]  # the relative error of each trained weight's gradient

    @property
    def largest(self) -> float:
        return max([self.loss, *self.by_weight.values()])


def _compare_step(
    config: Config, model: Model, folders: Folders, weights: _Weights, step: MegatronStep, tolerance: float
) -> Findings:
    """Compare the loss and the gradients. If they differ, look for the config key that is the cause."""
    errors = _step_errors(model, folders, weights, step)
    findings = Findings(compared_weights=len(errors.by_weight), largest_error=errors.largest)
    if errors.largest <= tolerance:
        return findings

    if errors.loss > tolerance:
        findings.faults.append(f'The loss is {step.loss:.6g}, but transformers computes {errors.reference_loss:.6g}.')
    wrong_weights = worst_first(errors.by_weight, tolerance)
    if wrong_weights:
        worst = wrong_weights[0]
        findings.faults.append(
            f'The gradients of {len(wrong_weights)} of {len(errors.by_weight)} weights differ from those in '
            f'transformers. The worst is {worst}, which differs by {comparison.percent(errors.by_weight[worst])} '
            f'(limit {comparison.percent(tolerance)}).'
        )

    if step.aux_losses:  # the cause is looked for in a step without them
        findings.suspected_aux_losses = step.aux_losses
        return findings

    def agrees(changed_config: Config) -> bool:
        changed_model = model_before_step(changed_config, weights.start_tensors, folders.start_adapter)
        return _step_errors(changed_model, folders, weights, step).largest <= tolerance

    causes = step.known_causes
    # A model that was built differently changes nearly all gradients. If only a few differ, no key is the cause.
    may_be_a_key = len(wrong_weights) > len(errors.by_weight) / 2
    if step.distillation and step.distillation.vocabularies_differ:
        may_be_a_key = False  # the key is looked for in a step with equal vocabularies
    if not causes and may_be_a_key:
        cause = config_search.find_cause(config, agrees)
        if cause:
            causes = [cause]
    findings.faults += causes
    teacher_may_tie = bool(step.distillation and step.distillation.teacher_may_tie)
    has_experts = any('.experts.' in name for name in weights.saved)
    findings.may_be_a_tie = not causes and (has_experts or teacher_may_tie)
    return findings


def _step_errors(model: Model, folders: Folders, weights: _Weights, step: MegatronStep) -> _StepErrors:
    """Repeat the step with this model of transformers, and return how far Megatron's step is from it."""
    loss, weight_gradients = reference_loss.loss_and_gradients(model, step)
    if folders.start_adapter and folders.saved_adapter:
        adapter = lora.Adapter(folders.start_adapter)
        under_both_names = {**reference_model.with_checkpoint_names(model, weight_gradients), **weight_gradients}
        expected = adapter.gradients(under_both_names)
        actual = _gradients_of_update(adapter.tensors, lora.Adapter(folders.saved_adapter).tensors)
    else:
        expected = {name: weight_gradients[name] * mask for name, mask in weights.trained.items() if mask.any()}
        actual = _gradients_of_update(model.state_dict(), weights.saved)

    loss_error = abs(step.loss - loss) / abs(loss)
    return _StepErrors(loss, _nan_as_infinite(loss_error), relative_errors(actual, expected))


def _trained_by_parameter_name(config: Config, step: MegatronStep) -> Tensors:
    """Return `step.trained` with the names and shapes of transformers' parameters."""
    if not step.trained:
        return {}
    loaded = reference_model.load(config, step.trained)
    trained = {}
    for name, mask in loaded.model.state_dict().items():
        # A weight that Megatron lacks can still be in the saved model, if it was copied from the loaded checkpoint.
        trained[name] = torch.zeros_like(mask) if name in loaded.random_weights else mask
    return trained


def _gradients_of_update(before: Tensors, after: Tensors) -> Tensors:
    """Return the gradients that one step of gradient descent has applied."""
    return {name: (before[name] - after[name]) / STEP_SIZE for name in before if name in after}


def _changed_frozen_weights(start_weights: Tensors, weights: _Weights) -> list[str]:
    """Return a fault if a weight that the job does not train is saved with other values than it was loaded with."""
    changed = []
    for name, mask in weights.trained.items():
        if not mask.any() and not torch.allclose(weights.saved[name], start_weights[name], 0, _FROZEN_TOLERANCE):
            changed.append(name)
    if not changed:
        return []
    return [f'The job does not train {first_and_count(changed)}, but saves other values than it has loaded.']


def _compare_adapter(findings: Findings, config: Config, adapter: Path, weights: _Weights, tolerance: float) -> None:
    """Add a finding if the saved adapter gives another model than the merged copy, by hand or in PEFT."""
    expected = lora.Adapter(adapter).merged_model(config, weights.start_tensors).state_dict()
    wrong = worst_first(relative_errors(weights.saved, expected, floor=0), tolerance)
    if wrong:
        findings.faults.append(f'The merged copy and the saved adapter disagree about {first_and_count(wrong)}.')
        return

    try:
        in_peft = lora.merged_by_peft(reference_model.load(config, weights.start_tensors).model, adapter)
    except Exception as error:
        findings.faults.append(f'PEFT cannot load the saved adapter: {Failure.from_error(error).message}')
        return

    left_out = worst_first(relative_errors(in_peft, expected, floor=0), tolerance)
    not_fused = [name for name in left_out if expected[name].ndim != 3]
    if not_fused:
        findings.faults.append(f'PEFT does not apply the saved adapter to {first_and_count(not_fused)}.')
    elif left_out:  # for some models, PEFT has no way to load LoRA into experts that transformers has fused
        findings.warnings.append(
            f'PEFT does not apply the saved adapter to the experts in {first_and_count(left_out)}. Use the merged '
            'copy, which is correct.'
        )


def _missing_metadata(folders: Folders) -> list[str]:
    """Return a warning for each piece of information that serving needs, and that the saved files lack."""
    warnings = []
    file_name = 'generation_config.json'
    if (folders.start_model / file_name).exists() and not (folders.saved_model / file_name).exists():
        warnings.append(f"The saved model lacks {file_name}. Copy it from the base model's folder.")
    if folders.saved_adapter:
        adapter_config = json.loads((folders.saved_adapter / 'adapter_config.json').read_text(encoding='utf-8'))
        if not adapter_config.get('base_model_name_or_path'):
            warnings.append('The saved adapter has no `base_model_name_or_path`. Name the base model when you load it.')
    return warnings


def relative_errors(
    actual: Tensors, expected: Tensors, floor: float = comparison.NEGLIGIBLE_FRACTION
) -> dict[str, float]:
    """Return the error of each expected tensor, relative to its norm or to `floor` times the largest norm."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    smallest_norm = max(floor * max(norms.values(), default=0), 1e-30)
    errors = {}
    for name, tensor in expected.items():
        if name not in actual:
            errors[name] = math.inf
            continue
        distance = float((actual[name].double() - tensor.double()).norm())
        errors[name] = _nan_as_infinite(distance / max(norms[name], smallest_norm))
    return errors


def _nan_as_infinite(error: float) -> float:
    return math.inf if math.isnan(error) else error


def worst_first(errors: dict[str, float], tolerance: float) -> list[str]:
    """Return the names whose error is above the tolerance, with the largest error first."""
    wrong = [name for name in sorted(errors) if errors[name] > tolerance]
    return sorted(wrong, key=lambda name: -errors[name])


def first_and_count(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f'{names[0]} (and {len(names) - 1} more)'
