"""Find the pad tokens that ms-swift adds to a padding-free batch, so that it can be split over TP and CP ranks."""

from swift_guard.upstream import Config, PackedSeqParams, Tensor, mpu, torch


def mask_for_routers(packed: PackedSeqParams, local_length: int, config: Config) -> Tensor | None:
    """Return a mask of shape [1, tokens] that is True for the pad tokens among those that this rank routes.

    `local_length` is the number of tokens on this context-parallel rank. Return None if the batch does not state the
    lengths of its samples. Everything is computed on the device, so there is no sync.
    """
    sample_lengths = getattr(packed, 'seq_lens', None)
    boundaries = packed.cu_seqlens_q.long()
    sequence_count = len(boundaries) - 1
    if sample_lengths is None or len(sample_lengths) > sequence_count:
        return None

    # The sequences that follow the samples consist only of padding.
    lengths = boundaries.new_zeros(sequence_count)
    lengths[: len(sample_lengths)] = sample_lengths

    indices = _indices_in_full_batch(boundaries, local_length, config)
    sequence = torch.bucketize(indices, boundaries[1:-1], right=True)
    is_padding = indices - boundaries[sequence] >= lengths[sequence]
    if config.sequence_parallel:
        is_padding = is_padding.chunk(config.tensor_model_parallel_size)[mpu.get_tensor_model_parallel_rank()]
    return is_padding[None]


def _indices_in_full_batch(boundaries: Tensor, local_length: int, config: Config) -> Tensor:
    """Return where each token of this context-parallel rank was before the batch was split."""
    size = config.context_parallel_size
    rank = mpu.get_context_parallel_rank()
    local_indices = torch.arange(local_length, device=boundaries.device)
    if size == 1 or getattr(config, 'cp_partition_mode', None) == 'contiguous':
        return rank * local_length + local_indices

    # Each sequence is cut into 2 * size chunks. Rank r has the r-th chunk from the start, then the r-th from the end.
    local_boundaries = boundaries // size
    sequence = torch.bucketize(local_indices, local_boundaries[1:-1], right=True)
    offset = local_indices - local_boundaries[sequence]
    chunk_length = local_boundaries.diff()[sequence] // 2
    in_first_chunk = boundaries[sequence] + rank * chunk_length + offset
    in_second_chunk = boundaries[sequence + 1] - (rank + 2) * chunk_length + offset
    return torch.where(offset < chunk_length, in_first_chunk, in_second_chunk)
