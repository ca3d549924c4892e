"""The lengths that were stored with a prepared dataset."""

import zlib

from swift_guard.cluster.barrier import gathered
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Rows
from swift_guard.upstream import Arguments, Array, Dataset, datasets, np

_MEDIA = ('images', 'videos', 'audios')


def _read(dataset: Dataset, sequences: int, multiple: int) -> Rows | None:
    """Each sequence is padded to a `multiple`. None if no row has lengths, or if one has other than `sequences`."""
    import pyarrow.compute as pc

    table = getattr(dataset, 'dataset', dataset)
    if not isinstance(table, datasets.Dataset) or 'lengths' not in table.column_names or len(table) != len(dataset):
        return None

    def items(name: str) -> Array:
        column = table.data.column(name)
        is_list = hasattr(column.type, 'value_type')
        return (pc.list_value_length(column).fill_null(0) if is_list else column.is_valid()).to_numpy()

    known, column = items('lengths') > 0, table.data.column('lengths')
    values = (pc.list_flatten(column) if hasattr(column.type, 'value_type') else column.drop_null()).to_numpy()
    if not known.any() or len(values) != sequences * known.sum():
        return None
    # Upstream answers for a lazy row that cannot be encoded with any other row.
    lengths = np.full((len(known), sequences), values.max())
    lengths[known] = values.reshape(-1, sequences)
    media = sum((items(name) for name in table.column_names if name.endswith(_MEDIA)), np.zeros(len(known))) > 0
    chosen = slice(None) if table._indices is None else table._indices.column(0).to_numpy()
    return Rows(padding.rounded_up(lengths, multiple)[chosen], media[chosen])


def agreed(dataset: Dataset, args: Arguments, obstacle: str | None) -> Rows | str:
    """Or the reason why some rank cannot balance. Ranks with other lengths would plan apart, and then hang."""
    rows = _read(dataset, 2 if args.rlhf_type else 1, padding.of_each_sequence(args.context_parallel_size))
    missing = None if rows else 'the rows have no stored lengths. --lazy_tokenize false stores them'
    answers = gathered((obstacle or missing, rows and zlib.crc32(rows.lengths.tobytes() + rows.media.tobytes())))
    reason = next((reason for reason, _ in answers if reason), None)
    return rows if rows and not reason and len(set(answers)) == 1 else reason or 'the nodes have different lengths'
