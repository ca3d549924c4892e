"""Apply every patch's declarations to one job."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import NOWHERE, Release
from swift_guard.audit.unknown import Unknown
from swift_guard.patching import Patch, registered_patches
from swift_guard.patching.versions import release
from swift_guard.patching.wrong_results import Declared, Possibly, Remedy, Severity, WrongResult
from swift_guard.upstream import Json


@dataclass(frozen=True)
class Finding:
    """A wrong result that unpatched ms-swift gives this job."""

    patch: str
    name: str  # of the declaration
    result: WrongResult
    evidence: str
    is_certain: bool  # False if it depends on something that no file records
    is_corrected: bool  # True if the patch was on, and corrects this result

    @property
    def is_serious(self) -> bool:
        return self.is_certain and not self.is_corrected and self.result.severity == Severity.SERIOUS

    def as_json(self) -> Json:
        return {
            'patch': self.patch,
            'name': self.name,
            'severity': self.result.severity.value,
            'certain': self.is_certain,
            'consequence': self.result.consequence,
            'evidence': self.evidence,
            'remedy': self.result.remedy.value,
            'advice': self.result.advice,
            'corrects': self.result.corrects,
        }


class Assumption(NamedTuple):
    """A release that the job's folder does not record, and the patches whose answer depends on it."""

    release: Release
    patches: set[str]


@dataclass
class Audit:
    """All that the declarations say about one job."""

    findings: list[Finding] = field(default_factory=list)  # worst first
    assumptions: dict[str, Assumption] = field(default_factory=dict)  # by library
    unchecked: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # a reason -> patches

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_corrected]

    @property
    def corrected(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_corrected]

    def as_json(self) -> Json:
        assumed_releases = []
        for library, assumption in sorted(self.assumptions.items()):
            version, source = assumption.release
            patches = sorted(assumption.patches)
            assumed_releases.append({'library': library, 'version': version, 'source': source, 'patches': patches})
        return {
            'serious': any(finding.is_serious for finding in self.findings),
            'faults': [finding.as_json() for finding in self.faults],
            'corrected': [finding.as_json() for finding in self.corrected],
            'assumed_releases': assumed_releases,
            'unchecked': [{'reason': why, 'patches': sorted(names)} for why, names in self.unchecked.items()],
        }


def examine(job: JobFacts) -> Audit:
    """Return the wrong results that apply to this job, whether or not their patches were on."""
    patches = registered_patches()
    assert patches, 'Import swift_guard.patches first. Without the patches, every job would seem to have no fault.'
    audit = Audit()
    for patch in patches:
        for declared in patch.wrong_results:
            _apply(patch, declared, job, audit)
    audit.findings.sort(key=worst_first)
    return audit


def worst_first(finding: Finding) -> tuple[bool, int, int]:
    """The key that sorts findings by certainty, then by severity, and then by the work that the remedy takes."""
    result = finding.result
    return not finding.is_certain, list(Severity).index(result.severity), list(Remedy).index(result.remedy)


def _apply(patch: Patch, declared: Declared, job: JobFacts, audit: Audit) -> None:
    """Add one declaration's answer to the audit."""
    if job.is_later_export and declared.result.also_in_exports:
        job = job.without_patch(patch.name)
    is_corrected = _was_corrected(patch, declared.result, job)
    job.releases.assumed.clear()
    try:
        answer = declared.detect(job)
    except Exception as error:  # the files can hold anything, and one odd value must not hide the other faults
        if not is_corrected:
            audit.unchecked[_reason(error)].add(patch.name)
        return

    # The releases come last, so that an assumption is reported only where it decides something.
    releases = patch.releases_with(declared.result)
    if answer and releases and not job.releases.within(releases):
        answer = None
    assumed = job.releases.assumed
    if not is_corrected:
        for library, assumed_release in assumed.items():
            audit.assumptions.setdefault(library, Assumption(assumed_release, set())).patches.add(patch.name)
    if not answer:
        return

    knows_releases = all(each.source != NOWHERE for each in assumed.values())
    is_certain = knows_releases and not isinstance(answer, Possibly)
    evidence = answer.evidence if isinstance(answer, Possibly) else answer
    audit.findings.append(Finding(patch.name, declared.name, declared.result, evidence, is_certain, is_corrected))


def _was_corrected(patch: Patch, result: WrongResult, job: JobFacts) -> bool:
    """Return whether the job ran with a fix for this wrong result."""
    if not job.had_on(patch.name) or result.corrects is None:
        return False
    if result.only_with:
        setting, value = result.only_with
        if job.setting(setting.name) != value:
            return False
    own_release = job.releases.recorded.get('swift-guard')
    return not own_release or release(own_release) >= release(result.fixed_since)


def _reason(error: Exception) -> str:
    if isinstance(error, Unknown):
        return str(error)
    if isinstance(error, OSError):
        return f'a file cannot be read ({error})'
    return f"the run's files hold an unexpected value ({error!r})"
