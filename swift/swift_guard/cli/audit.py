"""Find the past runs under each PATH, and show which known faults made them train or save a wrong model."""

import argparse
import os
import re
import sys
from collections import Counter
from pathlib import Path

from swift_guard.audit import releases, runs, wording
from swift_guard.audit.facts import JobFacts
from swift_guard.cli.output import EXIT_FAULT, EXIT_OK, EXIT_USAGE, print_json, say
from swift_guard.log import printable
from swift_guard.run import record
from swift_guard.upstream import Json

_SOURCES = {releases.ENVIRONMENT: 'which is installed here', releases.OPTION: 'as --release says'}


def parse_release(text: str) -> tuple[str, str]:
    """Return the library and the version in a value of --release."""
    match = re.fullmatch(r'([\w-]+)==?(\d[\w.+-]{0,60})', text)
    if match is None:
        raise argparse.ArgumentTypeError(f'{text!r:.60} is not a release. Write it like megatron-core==0.16.1.')
    library = match[1].lower().replace('_', '-')
    if library not in record.DISTRIBUTIONS:
        raise argparse.ArgumentTypeError(f'{library:.60} is not known. Use one of: {", ".join(record.DISTRIBUTIONS)}.')
    return library, match[2]


def run(as_json: bool, paths: list[Path], release: list[tuple[str, str]]) -> int:
    """Run `swift-guard audit`, and return its exit code."""
    if not any(map(os.path.lexists, paths)):
        print(printable(f'swift-guard: {paths[0]} does not exist. Give a folder that holds runs.'), file=sys.stderr)
        return EXIT_USAGE

    report = make_report(paths, dict(release))
    if as_json:
        print_json(report)
    else:
        _show_report(report)
    return EXIT_OK if report['ok'] else EXIT_FAULT


def make_report(paths: list[Path], named_releases: dict[str, str]) -> Json:
    """Audit every run under the paths. docs/settings.md describes the keys."""
    audited = []
    skipped = []
    for folder, problem in runs.find(paths):
        if problem is None:
            try:
                audited.append(_describe_run(folder, runs.read(folder, named_releases)))
            except runs.NotAudited as error:
                problem = str(error)
        if problem:
            skipped.append({'folder': str(folder), 'reason': problem})
    return {'ok': not any(each['serious'] for each in audited), 'runs': audited, 'skipped': skipped}


def _describe_run(folder: Path, job: JobFacts) -> Json:
    return {
        'folder': str(folder),
        'model_type': job.model.type[:100],
        'ms_swift': job.releases.recorded.get('ms-swift'),
        'with_swift_guard': bool(job.record),
        'has_outputs': job.outputs.exist,
        **runs.examine(job).as_json(),
    }


def _show_report(report: Json) -> None:
    """Print the runs from the best to the worst, so that the worst ones stay on the screen. Then print a summary."""
    for skipped in report['skipped']:
        print(_one_line(f'{skipped["folder"]}: not audited. {skipped["reason"]}'))
    for audited in sorted(report['runs'], key=lambda each: (each['serious'], bool(each['faults']))):
        _show_run(audited)

    counts = Counter((each['serious'], bool(each['faults'])) for each in report['runs'])
    print(
        f'Runs with serious faults: {counts[True, True]}. With only other faults: {counts[False, True]}. '
        f'With no known fault: {counts[False, False]}. Not audited: {len(report["skipped"])}.'
    )


def _show_run(audited: Json) -> None:
    facts = [audited['model_type'], f'ms-swift {audited["ms_swift"] or "of an unknown release"}']
    facts.append('with swift-guard' if audited['with_swift_guard'] else 'no record of swift-guard')
    heading = f'{audited["folder"]} ({", ".join(facts)})'
    print(_one_line(heading if audited['faults'] else f'{heading}: no known fault'))

    for fault in audited['faults']:
        say(wording.label(fault), wording.consequence(fault))
        say('', f'Evidence: {fault["evidence"]}')
        say('', f'Remedy: {wording.remedy(fault)}')
    if audited['faults'] and not audited['has_outputs']:
        say('note', 'The folder has no log and no checkpoint. If the job never trained, its faults did no harm.')
    for assumption in audited['assumed_releases']:
        say('assumed', _describe_assumption(assumption))
    for unchecked in audited['unchecked']:
        say('unknown', f'{", ".join(unchecked["patches"])}: not checked, because {unchecked["reason"]}.')
    if audited['faults'] or audited['assumed_releases'] or audited['unchecked']:
        print()


def _describe_assumption(assumption: Json) -> str:
    library = assumption['library']
    patches = ', '.join(assumption['patches'])
    if assumption['source'] == releases.NOWHERE:
        return (
            f'The answer for {patches} depends on the release of {library}, which the folder does not record and which '
            f'is not installed here. Name it with --release {library}==VERSION.'
        )
    return (
        f'The answer for {patches} assumes {library} {assumption["version"]}, {_SOURCES[assumption["source"]]}. The '
        f'folder does not record that release. To name another, pass --release {library}==VERSION.'
    )


def _one_line(text: str) -> str:
    return printable(text).replace('\n', r'\n')
