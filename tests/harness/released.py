"""The files that earlier releases of swift-guard stored for one DPO job, which crashed in step 4.

scripts/record_release.py adds the archive of a release.
"""

import json
import tarfile
from pathlib import Path

from swift_guard.run import completion
from tests.harness import ROOT
from tests.harness.preparing import caches
from tests.harness.training import EXACT, PRECOMPUTED, RESUMABLE

ARCHIVES = ROOT / 'tests/compatibility/releases'
WRITTEN_IN = Path('/tmp/swift-guard-release')


def flags(folder):
    """Return the flags of the job, with its files in this folder."""
    job = {'rlhf_type': 'dpo', 'model': folder / 'model', 'model_type': 'qwen3', 'template': 'chatml', 'lr': 1e-4}
    files = {'dataset': folder / 'pairs.jsonl', 'external_plugins': folder / 'plugin.py', 'output_dir': folder / 'out'}
    return {**EXACT, **RESUMABLE, **job, **files, 'save_steps': 2, 'save_safetensors': False}


def environment(folder):
    """Return the environment of the job, with its caches in this folder."""
    return {
        **caches(folder / 'cache'),
        **PRECOMPUTED,
        'SWIFT_GUARD_RESUME': 'auto',
        'SWIFT_GUARD_STORE_TOKENS': 'always',
    }


def unpack(archive, folder):
    """Unpack an archive as if the job had run in `folder`. Only the JSON files hold paths that need replacing."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter='fully_trusted')
    for path in folder.rglob('*.json'):
        path.write_text(path.read_text().replace(str(WRITTEN_IN), str(folder)))
    for path in folder.rglob(completion.FILE_NAME):
        marker = json.loads(path.read_text())
        if completion.OWN_CHECKSUM in marker:  # the checksum covers the paths that were just replaced
            path.write_text(json.dumps(completion.with_checksum(marker)))
    link = folder / 'out/last-checkpoint'
    link.unlink()
    link.symlink_to('checkpoint-2')
    return folder
