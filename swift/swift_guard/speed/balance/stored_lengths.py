"""Read the sample lengths that were stored with a prepared dataset, and check that all ranks have the same ones."""

import zlib
from typing import Any

from swift_guard import settings
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import SampleLengths
from swift_guard.upstream import Arguments, Array, Dataset, datasets, np

# A column holds media if its name ends with one of these, as `images` and `rejected_images` do.
_MEDIA_COLUMNS = ('images', 'videos', 'audios')


def _holds_lists(column: Any) -> bool:
    return hasattr(column.type, 'value_type')


def _has_values(column: Any) -> Array:
    """Return, for each row of an Arrow column, whether it is neither null nor an empty list."""
    import pyarrow.compute as pc

    if _holds_lists(column):
        return pc.list_value_length(column).fill_null(0).to_numpy() > 0
    return column.is_valid().to_numpy()


def _all_values(column: Any) -> Array:
    """Return the values of an Arrow column as one flat array, without the null rows."""
    import pyarrow.compute as pc

    if _holds_lists(column):
        return pc.list_flatten(column).to_numpy()
    return column.drop_null().to_numpy()


def _read(dataset: Dataset, sequences_per_sample: int, multiple: int) -> SampleLengths | None:
    """Return the dataset's `lengths` column, rounded up to `multiple`, and which samples have media.

    A sample without lengths gets the longest length. Return None if the column is missing or empty, or if it does not
    hold `sequences_per_sample` lengths per sample.
    """
    table = getattr(dataset, 'dataset', dataset)  # a lazily encoded dataset wraps the table
    if not isinstance(table, datasets.Dataset) or 'lengths' not in table.column_names or len(table) != len(dataset):
        return None
    column = table.data.column('lengths')
    has_lengths = _has_values(column)
    values = _all_values(column)
    if not has_lengths.any() or len(values) != sequences_per_sample * has_lengths.sum():
        return None

    # Upstream replaces a sample that cannot be encoded with a random other one, so assume the longest.
    lengths = np.full((len(has_lengths), sequences_per_sample), values.max())
    lengths[has_lengths] = values.reshape(-1, sequences_per_sample)
    lengths = padding.rounded_up(lengths, multiple)

    has_media = np.zeros(len(has_lengths), bool)
    for name in table.column_names:
        if name.endswith(_MEDIA_COLUMNS):
            has_media |= _has_values(table.data.column(name))

    if table._indices is None:
        return SampleLengths(lengths, has_media)
    # A shuffled or split dataset keeps its Arrow table, and selects from it by index.
    selected = table._indices.column(0).to_numpy()
    return SampleLengths(lengths[selected], has_media[selected])


def read_on_all_ranks(dataset: Dataset, args: Arguments, obstacle: str | None) -> SampleLengths | str:
    """Return the lengths if all ranks can balance and have the same lengths. Otherwise return the reason.

    Every rank must call this. `obstacle` is a reason that this rank has found already. Ranks with different lengths
    would plan different numbers of micro-batches, and then hang.
    """
    sequences_per_sample = 2 if args.rlhf_type else 1
    samples = _read(dataset, sequences_per_sample, padding.sequence_multiple(args.context_parallel_size))
    checksum = None
    if samples:
        checksum = zlib.crc32(samples.lengths.tobytes() + samples.media.tobytes())
    elif not obstacle:
        obstacle = 'the samples have no stored lengths. Pass --lazy_tokenize false to store them'
    # Measuring lazy samples opens every media file before the first step, which SWIFT_GUARD_FAST=1 does not do.
    if samples and samples.media.any() and args.lazy_tokenize and settings.BALANCE.is_implied():
        obstacle = obstacle or (
            f'the lengths of samples with media are not known. {settings.BALANCE.name}=1 measures them before training'
        )

    answers = all_gather_objects((obstacle, checksum))
    for reason, _ in answers:
        if reason:
            return reason
    if samples and len(set(answers)) == 1:
        return samples
    return 'the lengths of the samples differ between ranks. Check that all nodes read the same data'
