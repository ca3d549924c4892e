"""`WrongResult`: one way in which unpatched ms-swift trains or saves a wrong model, as its patch declares it.

The declarations serve `swift-guard audit`, the log of a running job, and the tables in docs/earlier-runs.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from swift_guard.patching.versions import Versions
from swift_guard.settings import Setting

if TYPE_CHECKING:
    from swift_guard.audit.facts import JobFacts


class Severity(str, Enum):
    """How much harm a wrong result does, worst first. The values appear in JSON, so they must not change."""

    SERIOUS = 'serious'  # the model is not the one that the flags describe. Do not use it as it is
    MODERATE = 'moderate'  # the model is usable, but its training or its selection measurably differed
    MINOR = 'minor'  # the weights are as good as a correct run's. A log, a side file or exact repeatability is wrong


class Remedy(str, Enum):
    """What it takes to get a correct model, most work first. The values appear in JSON, so they must not change."""

    TRAIN_AGAIN = 'train again'
    EXPORT_AGAIN = 'export again'  # the trained weights are intact, and only their saved or loaded form is wrong
    NOTHING = 'nothing'


class Topic(str, Enum):
    """The tables of docs/earlier-runs.md, in their order."""

    LAYOUTS = 'Parallel layouts'
    MODELS = 'Models'
    ROUTERS = 'MoE routers'
    PREFERENCES = 'DPO, KTO and reward models'
    OFFLOADING = 'Optimizer offloading'
    RESUMING = 'Resuming'
    LORA = 'LoRA and exports'
    EVALUATION = 'Evaluation and saving'
    DATASETS = 'Datasets'


@dataclass(frozen=True)
class Possibly:
    """Evidence that a job is affected only if something holds that most such jobs avoid, and that no file records."""

    evidence: str  # what is known, and the condition that the user must check


# Returns the evidence if the job is affected, and otherwise None. It may raise `audit.unknown.Unknown`.
Detector = Callable[['JobFacts'], str | Possibly | None]


@dataclass(frozen=True, kw_only=True)
class WrongResult:
    """When a job gets a wrong result, what that means for its model, and what the user can do afterwards."""

    topic: Topic
    when: str  # completes "If the run had ...", without a full stop
    consequence: str  # full sentences in the present tense, so that they suit both past and running jobs
    severity: Severity
    remedy: Remedy
    advice: str = ''  # full sentences that add to the remedy, such as the command that exports again

    # Completes "corrects ...", as in "this job's expert gradients". None if the patch does not fix this result.
    corrects: str | None
    only_with: tuple[Setting[Any], str] | None = None  # the patch only warns, unless this setting has this value
    # An export is a command of its own, which may have run without the patch. With this, its tensors decide.
    also_in_exports: bool = False
    fixed_since: str = ''  # the release of swift-guard, if earlier releases have the patch but lack this fix

    releases: Versions | None = None  # the releases with the fault, if they differ from the patch's `versions`


@dataclass(frozen=True)
class Declared:
    """A wrong result, with the function that detects it in a job."""

    result: WrongResult
    detect: Detector

    @property
    def name(self) -> str:
        """The name that tells a patch's wrong results apart. It appears in JSON, so it must not change."""
        return self.detect.__name__.replace('_', '-')
