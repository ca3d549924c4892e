"""Decide whether two runs of the same step agree, given the rounding that their precision allows.

A run is described by the result of `step.measure`. That result has the loss, the gradient norm, and a sketch of the
gradient and of the update of each weight. All errors and tolerances are relative. Start reading at `compare`.
"""

import math
import re
import statistics
from dataclasses import dataclass, field

from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, np

# The relative error of one rounding. Accelerators multiply fp32 in TF32 or HF32, which are as coarse as fp16.
BF16_ROUNDING = 2.0**-8
ROUNDING_BY_DTYPE = {'bfloat16': BF16_ROUNDING, 'float16': 2.0**-11, 'float32': 2.0**-11}
# A CPU computes in true fp32, but a long sum collects about 2^9 roundings of 2^-24 each.
CPU_FP32_ROUNDING = 2.0**-15
# A tolerance is this many times the expected error, because other kernels and other orders of summing round elsewhere.
MARGIN = 6
# A tensor's error is taken relative to at least this fraction of the largest tensor. Without this floor, a gradient
# that should be 0 would consist only of rounding errors.
NEGLIGIBLE_FRACTION = 1e-3

# The keys of a measurement that hold sketches, each with the word that messages use for one sketch.
_QUANTITIES = {'gradients': 'gradient', 'updates': 'update'}

# What the user should do after a fault, by the name of the check.
_REMEDIES = {
    'layout': (
        'Do not train with these flags. Try another parallel layout, and run `swift-guard patches` to see whether '
        'a patch is turned off.'
    ),
    'kernels': 'Run `swift-guard doctor` on each affected node, and check its devices and kernel libraries.',
}


def relative_errors(measured: Json, reference: Json, quantity: str) -> dict[str, float]:
    """Return the error of the `gradients` or `updates` of each weight that has a gradient in either run."""
    trained_weights = set()
    for run in (measured, reference):
        trained_weights |= {name for name, sketch in run['gradients'].items() if any(sketch)}
    expected = {name: np.array(sketch) for name, sketch in reference[quantity].items()}
    smallest_norm = NEGLIGIBLE_FRACTION * max(np.linalg.norm(sketch) for sketch in expected.values())
    actual = measured[quantity]
    if not actual:  # FSDP gives no gradients
        return {}

    errors = {}
    for name in trained_weights:
        if name not in actual or name not in expected:
            errors[name] = math.inf
            continue
        distance = np.linalg.norm(actual[name] - expected[name])
        error = distance / max(np.linalg.norm(expected[name]), smallest_norm, 1e-30)
        errors[name] = math.inf if math.isnan(error) else float(error)
    return errors


def _weight_kind(quantity: str, name: str) -> str:
    """Return a key that is the same for the corresponding weights of all layers."""
    return f'{quantity} {re.sub(r"[0-9]+", "*", name)}'


@dataclass
class Tolerances:
    """The relative errors that are allowed."""

    default: float
    by_weight_kind: dict[str, float] = field(default_factory=dict)  # for the weights that rounding affects more

    @classmethod
    def from_bf16_run(cls, in_bf16: Json, reference: Json, rounding: float) -> 'Tolerances':
        """Derive tolerances from a bf16 run's errors against `reference`, scaled to the job's rounding error."""
        factor = MARGIN * rounding / BF16_ROUNDING
        by_weight_kind: dict[str, float] = {}
        for quantity in _QUANTITIES:
            for name, error in relative_errors(in_bf16, reference, quantity).items():
                kind = _weight_kind(quantity, name)
                by_weight_kind[kind] = max(factor * error, by_weight_kind.get(kind, 0))

        median_error = statistics.median(relative_errors(in_bf16, reference, 'gradients').values())
        return cls(factor * max(BF16_ROUNDING, median_error), by_weight_kind)

    def for_weight(self, quantity: str, name: str) -> float:
        return max(self.default, self.by_weight_kind.get(_weight_kind(quantity, name), 0))


def compare(
    check_name: str,
    measured: Json,
    reference: Json,
    reference_name: str,
    tolerances: Tolerances,
    *,
    compare_updates: bool = True,
) -> Check:
    """Return a Check of whether `measured` agrees with `reference`, which the message calls `reference_name`."""
    errors = {'gradients': relative_errors(measured, reference, 'gradients')}
    if compare_updates:
        errors['updates'] = relative_errors(measured, reference, 'updates')

    differences = [
        _describe_miscounted_norm(measured, reference),
        _describe_worst_weight(errors, tolerances),
        _describe_number('loss', measured['loss'], reference['loss'], 0.5 * tolerances.default),
        _describe_number('gradient norm', measured['grad_norm'], reference['grad_norm'], tolerances.default),
    ]
    summary = '; '.join(difference for difference in differences if difference)
    if summary:
        return Check(check_name, 'fault', f'Compared with {reference_name}, {summary}. {_REMEDIES[check_name]}')

    shown_errors = errors['gradients'] or errors.get('updates', {})
    median_error = statistics.median(shown_errors.values()) if shown_errors else 0
    return Check(
        check_name,
        'ok',
        f'The loss and the gradients of {len(shown_errors)} weights agree with {reference_name} '
        f'(median difference {median_error:.0e}, limit {tolerances.default:.0e}).',
    )


def _describe_miscounted_norm(measured: Json, reference: Json) -> str | None:
    """Name the two kinds of weight that the optimizer's gradient norm counts most wrongly, if there are any."""
    # If a single rank seems to miscount a kind of weight too, the cause is the export of that weight, not the layout.
    also_on_one_rank = reference.get('miscounted', {})
    times_counted = measured.get('miscounted', {})
    kinds = [kind for kind in times_counted if kind not in also_on_one_rank]
    if not kinds:
        return None
    kinds.sort(key=lambda kind: -abs(times_counted[kind] - 1))
    worst = [f'{kind} {times_counted[kind]:.2f} times' for kind in kinds[:2]]
    return f'the gradient norm counts {" and ".join(worst)} instead of once'


def _describe_worst_weight(errors: dict[str, dict[str, float]], tolerances: Tolerances) -> str | None:
    """Name the weight whose gradient is the most wrong or, if all gradients agree, whose update is the most wrong.

    A wrong gradient always makes the update wrong too, so there is no need to report both.
    """
    for quantity, error_by_weight in errors.items():
        wrong = [name for name, error in error_by_weight.items() if error > tolerances.for_weight(quantity, name)]
        if not wrong:
            continue
        worst = max(sorted(wrong), key=error_by_weight.__getitem__)  # among equal errors, the first by name
        description = (
            f'the {_QUANTITIES[quantity]} of {worst} differs by {percent(error_by_weight[worst])} '
            f'(limit {percent(tolerances.for_weight(quantity, worst))})'
        )
        if len(wrong) > 1:
            description += f', and {len(wrong) - 1} of the other {len(error_by_weight) - 1} weights differ too'
        return description
    return None


def _describe_number(name: str, actual: float, expected: float, tolerance: float) -> str | None:
    """Describe how a number differs from its expected value, or return None if they agree. NaN never agrees."""
    if abs(actual - expected) <= tolerance * abs(expected):
        return None
    return f'the {name} is {actual:.6g} instead of {expected:.6g}'


def percent(fraction: float) -> str:
    if fraction >= 0.1:
        return f'{fraction:.0%}'
    return f'{100 * fraction:.2g}%'
