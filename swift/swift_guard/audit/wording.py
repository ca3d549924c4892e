"""The sentences that `audit`, `report`, `plan` and a job's log share. They are made from the JSON of a finding."""

from collections import defaultdict

from swift_guard.patching.wrong_results import Remedy
from swift_guard.upstream import Json

_REMEDIES = {
    Remedy.TRAIN_AGAIN.value: 'Train again with the patch on.',
    Remedy.EXPORT_AGAIN.value: 'Export again with the patch on. The trained weights are intact.',
    Remedy.NOTHING.value: 'The model need not be trained or exported again.',
}


def label(fault: Json) -> str:
    """Return the word before a fault. Only a fault that is both serious and certain is in capitals."""
    if not fault['certain']:
        return 'possible'
    return fault['severity'].replace('serious', 'SERIOUS')


def consequence(fault: Json) -> str:
    return f'{fault["patch"]}: {fault["consequence"]}'


def remedy(fault: Json) -> str:
    if fault['corrects'] is None and fault['advice']:  # no patch fixes this fault
        return fault['advice']
    return f'{_REMEDIES[fault["remedy"]]} {fault["advice"]}'.strip()


def corrections(corrected: list[Json]) -> list[str]:
    """Return one line for each patch, such as "expert-gradients: corrects this job's expert gradients"."""
    things: dict[str, list[str]] = defaultdict(list)
    certain_patches = {finding['patch'] for finding in corrected if finding['certain']}
    for finding in corrected:
        is_the_best_known = finding['certain'] or finding['patch'] not in certain_patches
        if is_the_best_known and finding['corrects'] not in things[finding['patch']]:
            things[finding['patch']].append(finding['corrects'])

    lines = []
    for patch, corrects in things.items():
        verb = 'corrects' if patch in certain_patches else 'may correct'
        lines.append(f'{patch}: {verb} {", and ".join(corrects)}')
    return lines


def missing_fix(fault: Json) -> str:
    """Describe a fault of a job that is about to train, together with the reason why its patch is off."""
    severity = fault['severity'] if fault['certain'] else f'possibly {fault["severity"]}'
    return f'{fault["patch"]} ({severity}): {fault["consequence"]} {fault["evidence"]} {fault["why_off"]}'
