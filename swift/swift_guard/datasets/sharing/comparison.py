"""Check that all nodes hold the same data.

Each rank takes its samples by their index in the dataset. If the nodes' copies differ, the job still runs, but it does
not train on the data that the user intended. The first rank of each node describes its data, and rank 0 compares the
descriptions.
"""

import hashlib
import os
from collections import defaultdict
from pathlib import Path

from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Barrier
from swift_guard.common.origins import PLACE
from swift_guard.datasets.sharing.handover import arrow_files
from swift_guard.datasets.sources import DataSources
from swift_guard.datasets.tokens.encoder import TOKENS
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.files import sample
from swift_guard.upstream import Dataset

# These columns hold file paths, which may differ between nodes that have the same data.
_PATH_COLUMNS = {'dataset', 'images', 'videos', 'audios', 'rejected_images', 'teacher_images'}
_SAMPLE_BYTES = 1 << 20  # how much is compared at each end of a streamed file


def require_same_rows(barrier: Barrier, datasets: list[Dataset], leader: int) -> None:
    """Raise on every rank if the nodes' prepared rows differ.

    Reading every row is slow, so it is skipped if all nodes have the same leader and see the same files.
    """
    fingerprint = None
    if local_rank() == 0:
        fingerprint = _fingerprint_files(datasets, leader)
    rows_may_differ = barrier.decide(fingerprint, _fingerprints_differ)
    if not rows_may_differ:
        return

    report = None
    if local_rank() == 0:
        report = [identity.node_name(), _describe_rows(datasets)]
    barrier.decide(report, _require_equal_reports)


def require_same_stream(barrier: Barrier, sources: DataSources) -> None:
    """Raise on every rank if the nodes' streamed local files differ."""
    report = None
    if local_rank() == 0:
        report = [identity.node_name(), _describe_files(sources)]
    barrier.decide(report, _require_equal_reports)


def _fingerprint_files(datasets: list[Dataset], leader: int) -> str:
    """Return a digest of this node's leader, and of the size and modification time of each Arrow file.

    The leader alone would not do: with `--cached_dataset`, each node may have its own copy at the same path.
    """
    file_stats = []
    for path in arrow_files(datasets):
        stat = os.stat(path)
        file_stats.append((stat.st_size, stat.st_mtime_ns))
    return hashlib.sha256(repr((leader, file_stats)).encode()).hexdigest()


def _fingerprints_differ(fingerprints: list[str | None]) -> bool:
    """Tell whether any two nodes gave different fingerprints. Only the first rank of a node gives one."""
    return len(set(fingerprints) - {None}) > 1


def _describe_rows(datasets: list[Dataset]) -> str:
    """Return the row counts of [train, validation] and a digest of their content, as text for the user."""
    digest = hashlib.sha256()
    row_counts = []
    for dataset in datasets:
        row_counts.append(0 if dataset is None else len(dataset))
        if not hasattr(dataset, 'column_names'):
            continue
        columns = sorted(set(dataset.column_names) - _PATH_COLUMNS - {TOKENS, PLACE})
        for batch in dataset.select_columns(columns).with_format('arrow').iter(batch_size=1000):
            digest.update(repr(batch.to_pydict()).encode(errors='backslashreplace'))
    return f'{row_counts[0]} training and {row_counts[1]} validation rows, digest {digest.hexdigest()[:16]}'


def _describe_files(sources: DataSources) -> str:
    """Return the total size of the local files and a digest of both ends of each, as text for the user.

    A stream cannot be read twice, so its rows cannot be compared.
    """
    digest = hashlib.sha256()
    for path, size in sources.file_sizes.items():
        offsets = (0, max(0, size - _SAMPLE_BYTES))
        digest.update(sample(Path(path), offsets, _SAMPLE_BYTES))
    total_bytes = sum(sources.file_sizes.values())
    return f'{total_bytes} bytes in local files, digest {digest.hexdigest()[:16]}'


def _require_equal_reports(reports: list[list[str] | None]) -> None:
    """Raise unless all descriptions are equal. The first rank of each node reports [node name, description]."""
    nodes_by_description = defaultdict(list)
    for report in reports:
        if report:
            node_name, description = report
            nodes_by_description[description].append(node_name)
    if len(nodes_by_description) <= 1:
        return

    lines = ['The nodes hold different data.']
    for description, node_names in nodes_by_description.items():
        lines.append(f'  {", ".join(node_names)}: {description}')
    lines.append(
        'Copy the same dataset and tokenizer to every node. '
        'If a preprocessor uses random numbers, seed it, or put the cache on storage that all nodes share.'
    )
    raise SwiftGuardError('\n'.join(lines))
