"""Count and shift tokens across context-parallel shards, for multi-token prediction (MTP).

No function here waits for the device.
"""

from swift_guard.upstream import IGNORE_INDEX, Model, PackedSeqParams, ProcessGroup, Tensor, torch


def supervised_mask(labels: Tensor, loss_mask: Tensor | None) -> Tensor:
    """Return a mask of the tokens that count towards the loss."""
    has_label = labels != IGNORE_INDEX
    if loss_mask is None:
        return has_label
    return has_label & loss_mask.bool()


def token_weight(model: Model, main_mask: Tensor, mtp_mask: Tensor) -> Tensor:
    """Return the factor for each token's MTP loss that makes the result a mean over the tokens of all shards.

    `main_mask` and `mtp_mask` select the tokens of this shard on which the main head and this MTP head train.
    """
    counts = torch.stack([main_mask.sum(), mtp_mask.sum()]).float()
    torch.distributed.all_reduce(counts, group=model.cp_group)
    main_tokens = counts[0]
    mtp_tokens = counts[1]

    # Megatron later divides the summed gradients: by the main head's tokens with a per-token loss, and otherwise by
    # the number of shards. Multiplying by the same number here cancels that division.
    config = model.config
    later_divisor = main_tokens if config.calculate_per_token_loss else config.context_parallel_size
    return later_divisor / mtp_tokens.clamp(min=1) * config.mtp_loss_scaling_factor / config.mtp_unroll_steps


def shift_left(shard: Tensor, packed_seq_params: PackedSeqParams, group: ProcessGroup) -> Tensor:
    """Give each position the value of the next position in its sequence, along the first dimension.

    Context parallelism cuts each sequence into 2 * CP chunks. Rank n holds the n-th chunk from the start, followed by
    the n-th chunk from the end. With 3 ranks:

        chunk   0  1  2  3  4  5
        rank    0  1  2  2  1  0

    So the last position of a chunk needs the first value of the next chunk, which is usually on another rank. Gradients
    flow back to that rank. The last position of a sequence gets zeros.
    """
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    # Find where each sequence's two chunks lie in this shard: at [start, middle) and [middle, end).
    if packed_seq_params is None:
        boundaries = torch.arange(2, device=shard.device) * len(shard)
    else:
        boundaries = packed_seq_params.cu_seqlens_q.long() // group.size()
    starts = boundaries[:-1]
    ends = boundaries[1:]
    middles = (starts + ends) // 2

    # Gather the first value of every chunk. first_values[rank, 0] is from that rank's first chunk, and [rank, 1] is
    # from its second chunk.
    rank = group.rank()
    local_first_values = torch.stack([shard[starts], shard[middles]])
    first_values = gather_from_sequence_parallel_region(local_first_values[None], group=group)

    is_last_rank = rank + 1 == group.size()
    after_first_chunk = first_values[rank, 1] if is_last_rank else first_values[rank + 1, 0]
    after_second_chunk = torch.zeros_like(after_first_chunk) if rank == 0 else first_values[rank - 1, 1]

    shifted = shard.roll(-1, 0)
    shifted = shifted.index_put((middles - 1,), after_first_chunk)
    return shifted.index_put((ends - 1,), after_second_chunk)
