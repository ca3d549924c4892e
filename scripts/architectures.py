"""Rehearse each architecture that mcore-bridge knows, and write the table of models in docs/supported.md.

Usage: python -m scripts.architectures

Qwen's Omni models need the audio packages, which `make install AUDIO=1` adds.
"""

import os
import re
import sys
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from scripts.doc_sections import DOCS, collapsed, table, write_section
from swift_guard.patching.versions import installed_version
from tests.harness import architectures, datasets
from tests.harness.checking import report
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE

MIN_PASSING = 35  # architectures. If fewer pass, the script fails.
MAX_REASON_LENGTH = 240  # characters in a cell of the table
LIBRARIES = ['mcore-bridge', 'megatron-core', 'transformers']

PASSES = 'passes'
NOT_CHECKED = 'not checked'
NOT_TRIED = 'not tried'
FAILS = '**fails**'


class Result(NamedTuple):
    """How the rehearsal of one architecture ended."""

    status: str
    note: str


NEEDS_REMOTE_CODE = Result(NOT_TRIED, "The model needs its publisher's own code, which is downloaded with the weights.")


def shorten_reason(reason: str) -> str:
    """Return the reason without its line of code, and without the releases, which the page names only once."""
    first_part = re.split(r', in `| It needs native kernels', reason)[0]
    return textwrap.shorten(first_part, MAX_REASON_LENGTH, placeholder='...')


def rehearse(model_type: str) -> Result:
    """Build a model of this type from its config, and run `swift-guard rehearse` on it with two ranks."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model_flags = in_process(architectures.build, model_type, folder / 'model')
        if not model_flags:
            return NEEDS_REMOTE_CODE

        with_images = model_type in architectures.WITH_IMAGES
        rows = datasets.image_rows(40, folder) if with_images else datasets.chat_rows(40)
        flags = {
            **OFFLINE,
            **model_flags,
            **architectures.NEEDED_FLAGS.get(model_type, {}),
            'train_iters': 10,
            'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows),
            'global_batch_size': 4,
        }
        return result_of(model_type, report('rehearse', flags, ranks=2))


def result_of(model_type: str, rehearsal: dict[str, Any]) -> Result:
    """Turn the JSON output of `swift-guard rehearse` into a row of the table."""
    reason = rehearsal.get('not_checked')
    if reason:
        # This is how transformers reports that the model's own Python file is missing.
        if 'does not appear to have a file named' in reason:
            return NEEDS_REMOTE_CODE
        return Result(NOT_CHECKED, shorten_reason(reason))

    if not rehearsal['ok']:
        messages = [check['detail'] for check in rehearsal.get('checks', ()) if check['status'] == 'fault']
        messages += [fault['message'] for fault in rehearsal['faults']]
        return Result(FAILS, messages[0])
    return Result(PASSES, conditions_of(model_type))


def conditions_of(model_type: str) -> str:
    """Describe how the rehearsal of this architecture differs from the others."""
    notes = []
    if model_type in architectures.WITH_IMAGES:
        notes.append('The samples have images.')
    if model_type in architectures.WITH_THEIR_OWN_CODE:
        notes.append("Plain classes replace the publisher's own code.")
    needed_flags = architectures.NEEDED_FLAGS.get(model_type, {})
    if needed_flags:
        words = [f'--{flag} {str(value).lower()}' for flag, value in needed_flags.items()]
        notes.append(f'ms-swift needs `{" ".join(words)}`.')
    return ' '.join(notes)


def count_passing(results: dict[str, Result]) -> int:
    return sum(result.status == PASSES for result in results.values())


def render(results: dict[str, Result], versions: dict[str, str | None]) -> list[str]:
    """Return the lines of the page's section."""
    stack = ', '.join(f'{name} {version}' for name, version in versions.items())
    rows = [[f'`{name}`', result.status, result.note] for name, result in results.items()]
    return [
        f'{count_passing(results)} of the {len(results)} architectures pass, with {stack}.',
        '',
        *collapsed('The result for each architecture', table(['Model type', 'Rehearsal', 'Reason or note'], rows)),
    ]


def main() -> None:
    """Write the table, and fail if a rehearsal fails or too few pass."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    results = {}
    with ProcessPoolExecutor(2) as pool:
        model_types = pool.submit(in_process, architectures.known).result()
        for model_type, result in zip(model_types, pool.map(rehearse, model_types), strict=True):
            results[model_type] = result
            print(model_type, result.status, result.note, flush=True)

    versions = {name: installed_version(name) for name in LIBRARIES}
    write_section(DOCS / 'supported.md', 'architectures', render(results, versions))

    passing = count_passing(results)
    failing = [name for name, result in results.items() if result.status == FAILS]
    if failing:
        sys.exit(f'The rehearsal fails for {", ".join(failing)}. The table in docs/supported.md has the reasons.')
    if passing < MIN_PASSING:
        sys.exit(f'Only {passing} architectures pass, and at least {MIN_PASSING} must. See docs/supported.md.')


if __name__ == '__main__':
    main()
