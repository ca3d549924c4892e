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
from swift_guard.preflight.rehearsal.transformers_check.compared_job import STEP_SIZE
from swift_guard.preflight.rehearsal.transformers_check.megatron_step import MegatronStep
from swift_guard.upstream import Config, Tensors, torch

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


def compare(folders: Folders, step: MegatronStep, tolerance: float) -> Findings:
    """Compare the step's loss, its gradients and its saved files with transformers."""
    # Users load the saved config, so it decides what the reference computes.
    config = reference_model.read_config(folders.saved_model)
    saved = reference_model.load(config, reference_model.read_tensors(folders.saved_model))
    if saved.random_weights:
        fault = (
            f'The saved model lacks {_first_and_count(saved.random_weights)}, or has it in another shape, so '
            'transformers would draw it at random.'
        )
        return Findings(faults=[fault, *step.known_causes])

    saved_weights = saved.model.state_dict()
    findings = _compare_step(config, folders, saved_weights, step, tolerance)
    if findings.faults:
        return findings

    if folders.saved_adapter:
        _compare_adapter(findings, config, folders.start_model, folders.saved_adapter, saved_weights, tolerance)
    else:
        findings.faults += _changed_frozen_weights(config, folders.start_model, saved_weights, step)
    findings.warnings += _missing_metadata(folders)
    return findings


class _StepErrors(NamedTuple):
    reference_loss: float
    loss: float  # the relative error of the loss
    by_weight: dict[str, float]  # the relative error of each trained weight's gradient

    @property
    def largest(self) -> float:
        return max([self.loss, *self.by_weight.values()])


def _compare_step(
    config: Config, folders: Folders, saved_weights: Tensors, step: MegatronStep, tolerance: float
) -> Findings:
    """Compare the loss and the gradients. If they differ, look for the config key that is the cause."""
    errors = _step_errors(config, folders, saved_weights, step)
    findings = Findings(compared_weights=len(errors.by_weight), largest_error=errors.largest)
    if errors.largest <= tolerance:
        return findings

    if errors.loss > tolerance:
        findings.faults.append(f'The loss is {step.loss:.6g}, but transformers computes {errors.reference_loss:.6g}.')
    wrong_weights = _worst_first(errors.by_weight, tolerance)
    if wrong_weights:
        worst = wrong_weights[0]
        findings.faults.append(
            f'The gradients of {len(wrong_weights)} of {len(errors.by_weight)} weights differ from those in '
            f'transformers. The worst is {worst}, which differs by {comparison.percent(errors.by_weight[worst])} '
            f'(limit {comparison.percent(tolerance)}).'
        )

    def agrees(changed_config: Config) -> bool:
        return _step_errors(changed_config, folders, saved_weights, step).largest <= tolerance

    causes = step.known_causes
    # A model that was built differently changes nearly all gradients. If only a few differ, no key is the cause.
    if not causes and len(wrong_weights) > len(errors.by_weight) / 2:
        cause = config_search.find_cause(config, agrees)
        if cause:
            causes = [cause]
    findings.faults += causes
    findings.may_be_a_tie = not causes and any('.experts.' in name for name in saved_weights)
    return findings


def _step_errors(config: Config, folders: Folders, saved_weights: Tensors, step: MegatronStep) -> _StepErrors:
    """Repeat the step in transformers with this config, and return how far Megatron's step is from it."""
    start_tensors = reference_model.read_tensors(folders.start_model)
    if folders.start_adapter and folders.saved_adapter:
        adapter = lora.Adapter(folders.start_adapter)
        model = adapter.merged_model(config, start_tensors)
        loss, weight_gradients = reference_loss.loss_and_gradients(model, step)
        under_both_names = {**reference_model.with_checkpoint_names(model, weight_gradients), **weight_gradients}
        expected = adapter.gradients(under_both_names)
        actual = _gradients_of_update(adapter.tensors, lora.Adapter(folders.saved_adapter).tensors)
    else:
        model = reference_model.load(config, start_tensors).model
        loss, weight_gradients = reference_loss.loss_and_gradients(model, step)
        trained = _trained_by_parameter_name(config, step)
        expected = {name: weight_gradients[name] * mask for name, mask in trained.items() if mask.any()}
        actual = _gradients_of_update(model.state_dict(), saved_weights)

    loss_error = abs(step.loss - loss) / abs(loss)
    return _StepErrors(loss, _nan_as_infinite(loss_error), _relative_errors(actual, expected))


def _trained_by_parameter_name(config: Config, step: MegatronStep) -> Tensors:
    """Return `step.trained` with the names and shapes of transformers' parameters."""
    loaded = reference_model.load(config, step.trained)
    trained = {}
    for name, mask in loaded.model.state_dict().items():
        # A weight that Megatron lacks can still be in the saved model, if it was copied from the loaded checkpoint.
        trained[name] = torch.zeros_like(mask) if name in loaded.random_weights else mask
    return trained


def _gradients_of_update(before: Tensors, after: Tensors) -> Tensors:
    """Return the gradients that one step of gradient descent has applied."""
    return {name: (before[name] - after[name]) / STEP_SIZE for name in before if name in after}


def _changed_frozen_weights(config: Config, start_model: Path, saved_weights: Tensors, step: MegatronStep) -> list[str]:
    """Return a fault if a weight that the job does not train is saved with other values than it was loaded with."""
    start_weights = reference_model.load(config, reference_model.read_tensors(start_model)).model.state_dict()
    changed = []
    for name, mask in _trained_by_parameter_name(config, step).items():
        if not mask.any() and not torch.allclose(saved_weights[name], start_weights[name], 0, _FROZEN_TOLERANCE):
            changed.append(name)
    if not changed:
        return []
    return [f'The job does not train {_first_and_count(changed)}, but saves other values than it has loaded.']


def _compare_adapter(
    findings: Findings, config: Config, start_model: Path, adapter: Path, merged_copy: Tensors, tolerance: float
) -> None:
    """Add a finding if the saved adapter gives another model than the merged copy, by hand or in PEFT."""
    start_tensors = reference_model.read_tensors(start_model)
    expected = lora.Adapter(adapter).merged_model(config, start_tensors).state_dict()
    wrong = _worst_first(_relative_errors(merged_copy, expected, floor=0), tolerance)
    if wrong:
        findings.faults.append(f'The merged copy and the saved adapter disagree about {_first_and_count(wrong)}.')
        return

    try:
        in_peft = lora.merged_by_peft(reference_model.load(config, start_tensors).model, adapter)
    except Exception as error:
        findings.faults.append(f'PEFT cannot load the saved adapter: {Failure.from_error(error).message}')
        return

    left_out = _worst_first(_relative_errors(in_peft, expected, floor=0), tolerance)
    not_fused = [name for name in left_out if expected[name].ndim != 3]
    if not_fused:
        findings.faults.append(f'PEFT does not apply the saved adapter to {_first_and_count(not_fused)}.')
    elif left_out:  # for some models, PEFT has no way to load LoRA into experts that transformers has fused
        findings.warnings.append(
            f'PEFT does not apply the saved adapter to the experts in {_first_and_count(left_out)}. Use the merged '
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


def _relative_errors(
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


def _worst_first(errors: dict[str, float], tolerance: float) -> list[str]:
    """Return the names whose error is above the tolerance, with the largest error first."""
    wrong = [name for name in sorted(errors) if errors[name] > tolerance]
    return sorted(wrong, key=lambda name: -errors[name])


def _first_and_count(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f'{names[0]} (and {len(names) - 1} more)'
