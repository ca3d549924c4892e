"""How far two runs of a step are apart, and how far rounding lets them be."""

import math
import re
import statistics
from dataclasses import dataclass, field

from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, np

BF16 = 2.0**-8
# What one rounding loses. Accelerators multiply fp32 in TF32 or HF32, and a CPU's long sums lose some 2^9 roundings.
ROUNDING = {'bfloat16': BF16, 'float16': 2.0**-11, 'float32': 2.0**-11}
ROUNDING_OF_A_CPUS_FP32 = 2.0**-15
MARGIN = 6  # other kernels and other orders of summing round in other places
NEGLIGIBLE = 1e-3  # of the largest tensor. A gradient that should be 0 is all rounding
_PARTS = {'gradients': 'gradient', 'updates': 'update'}


def errors(seen: Json, reference: Json, part: str) -> dict[str, float]:
    """Relative, for each weight that has a gradient in either run."""
    trained = {name for run in (seen, reference) for name, sketch in run['gradients'].items() if any(sketch)}
    wanted = {name: np.array(sketch) for name, sketch in reference[part].items()}
    least = NEGLIGIBLE * max(map(np.linalg.norm, wanted.values()))

    def error(name: str) -> float:
        if name not in seen[part] or name not in wanted:
            return math.inf
        ratio = np.linalg.norm(seen[part][name] - wanted[name]) / max(np.linalg.norm(wanted[name]), least, 1e-30)
        return math.inf if math.isnan(ratio) else float(ratio)

    return {name: error(name) for name in trained} if seen[part] else {}


def _kind(part: str, name: str) -> str:
    return f'{part} {re.sub(r"[0-9]+", "*", name)}'


@dataclass
class Tolerances:
    usual: float
    by_kind: dict[str, float] = field(default_factory=dict)

    @classmethod
    def derived(cls, in_bf16: Json, reference: Json, rounding: float) -> 'Tolerances':
        """From what bf16 does to this very step on one rank, scaled to the precision in use."""
        factor = MARGIN * rounding / BF16
        by_kind: dict[str, float] = {}
        for part in _PARTS:
            for name, error in errors(in_bf16, reference, part).items():
                by_kind[_kind(part, name)] = max(factor * error, by_kind.get(_kind(part, name), 0))
        return cls(factor * max(BF16, statistics.median(errors(in_bf16, reference, 'gradients').values())), by_kind)

    def of(self, part: str, name: str) -> float:
        return max(self.usual, self.by_kind.get(_kind(part, name), 0))


def _percent(share: float) -> str:
    return f'{share:.0%}' if share >= 0.1 else f'{100 * share:.2g}%'


def _worst(found: dict[str, float], tolerances: Tolerances, part: str) -> str | None:
    wrong = sorted((name for name in found if found[name] > tolerances.of(part, name)), key=lambda n: (-found[n], n))
    if not wrong:
        return None
    allowed = _percent(tolerances.of(part, wrong[0]))
    others = f', and {len(wrong) - 1} of the other {len(found) - 1} are off too' if wrong[1:] else ''
    return f'the {_PARTS[part]} of {wrong[0]} is off by {_percent(found[wrong[0]])} where {allowed} is allowed{others}'


def _miscount(seen: Json, reference: Json) -> str | None:
    """What one rank seems to miscount too is the export's doing."""
    found = {
        kind: times for kind, times in seen.get('miscounted', {}).items() if kind not in reference.get('miscounted', {})
    }
    counts = [f'{kind} {times:.2f} times' for kind, times in sorted(found.items(), key=lambda each: -abs(each[1] - 1))]
    return f'the gradient norm counts {" and ".join(counts[:2])}, not once' if counts else None


def check(name: str, subject: str, seen: Json, reference: Json, tolerances: Tolerances, updates: bool = True) -> Check:
    faults: list[str | None] = [_miscount(seen, reference)]
    found = {part: errors(seen, reference, part) for part in _PARTS if updates or part == 'gradients'}
    # An update is wrong whenever its gradient is.
    faults.append(next(filter(None, (_worst(each, tolerances, part) for part, each in found.items())), None))
    for key, words, share in (('loss', 'loss', 0.5), ('grad_norm', 'gradient norm', 1)):
        if not abs(seen[key] - reference[key]) <= share * tolerances.usual * abs(reference[key]):
            faults.append(f'the {words} is {seen[key]:.6g}, not {reference[key]:.6g}')
    if any(faults):
        return Check(name, 'fault', f'against {subject}, {"; ".join(filter(None, faults))}')
    compared = found['gradients'] or found.get('updates', {})
    sizes = f'typically within {statistics.median(compared.values() or [0]):.0e}; {tolerances.usual:.0e} is allowed'
    return Check(name, 'ok', f'the loss and the gradients of {len(compared)} weights agree with {subject} ({sizes})')
