"""Make sure that all nodes hold the same data."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path

from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Meeting
from swift_guard.common.origins import PLACE
from swift_guard.datasets.sharing.handover import files_of
from swift_guard.datasets.sources import Sources
from swift_guard.datasets.tokens.encoder import TOKENS
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.files import sample
from swift_guard.upstream import Dataset

# These hold paths, which may rightly differ from node to node.
_PATH_COLUMNS = {'dataset', 'images', 'videos', 'audios', 'rejected_images', 'teacher_images'}
_SAMPLE_BYTES = 1 << 20


def _describe_rows(datasets: list[Dataset]) -> str:
    digest, counts = hashlib.sha256(), []
    for dataset in datasets:
        counts.append(0 if dataset is None else len(dataset))
        if hasattr(dataset, 'column_names'):
            columns = sorted(set(dataset.column_names) - _PATH_COLUMNS - {TOKENS, PLACE})
            for batch in dataset.select_columns(columns).with_format('arrow').iter(batch_size=1000):
                digest.update(repr(batch.to_pydict()).encode(errors='backslashreplace'))
    return f'{counts[0]} training and {counts[1]} validation rows, digest {digest.hexdigest()[:16]}'


def _describe_files(sources: Sources) -> str:
    """A stream cannot be read twice, so its local files are compared by their sizes and both ends."""
    digest = hashlib.sha256()
    for name, size in sources.file_sizes.items():
        digest.update(sample(Path(name), (0, max(0, size - _SAMPLE_BYTES)), _SAMPLE_BYTES))
    return f'{sum(sources.file_sizes.values())} bytes in local files, digest {digest.hexdigest()[:16]}'


def _judge(reports: list[list[str] | None]) -> None:
    nodes = defaultdict(list)
    for node, description in filter(None, reports):
        nodes[description].append(node)
    if len(nodes) > 1:
        lines = ''.join(f'  {", ".join(names)}: {description}\n' for description, names in nodes.items())
        raise SwiftGuardError(
            f'The nodes hold different data.\n{lines}Copy the same dataset and tokenizer to every node. '
            'If a preprocessor is random, seed it, or put the cache on storage that all nodes share.'
        )


def require_same_stream(meeting: Meeting, sources: Sources) -> None:
    meeting.decide([identity.node_name(), _describe_files(sources)] if local_rank() == 0 else None, _judge)


def require_same_rows(meeting: Meeting, datasets: list[Dataset], leader: int) -> None:
    """Rows are read only if the nodes may differ: they have several leaders, or their own copies of its files."""
    origin = None
    if local_rank() == 0:
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files_of(datasets))]
        origin = hashlib.sha256(repr((leader, stats)).encode()).hexdigest()
    if meeting.decide(origin, lambda origins: len(set(filter(None, origins))) > 1):
        meeting.decide([identity.node_name(), _describe_rows(datasets)] if local_rank() == 0 else None, _judge)
