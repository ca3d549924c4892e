"""What MTP needs from the other context-parallel shards. None of it waits for the device."""

from collections.abc import Callable

from swift_guard.upstream import IGNORE_INDEX, Model, PackedSeqParams, ProcessGroup, T, Tensor, torch


def keeping(function: Callable[..., T], results: list[T]) -> Callable[..., T]:
    def call(*args: object, **kwargs: object) -> T:
        results.append(function(*args, **kwargs))
        return results[-1]

    return call


def counted(labels: Tensor, mask: Tensor | None) -> Tensor:
    return labels != IGNORE_INDEX if mask is None else (labels != IGNORE_INDEX) & mask.bool()


def token_weight(model: Model, supervised: Tensor, predicted: Tensor) -> Tensor:
    """Stays on the device. The masks say which tokens the main head and this MTP head train on."""
    counts = torch.stack([supervised.sum(), predicted.sum()]).float()
    torch.distributed.all_reduce(counts, group=model.cp_group)
    config = model.config
    # Megatron divides the summed gradients by the main head's tokens, or else averages them over the shards.
    divisor = counts[0] if config.calculate_per_token_loss else config.context_parallel_size
    return divisor / counts[1].clamp(min=1) * config.mtp_loss_scaling_factor / config.mtp_unroll_steps


def shift_left(shard: Tensor, packed_seq_params: PackedSeqParams, group: ProcessGroup) -> Tensor:
    """Each position takes the next one's value, along the first dimension. Gradients flow back between the shards.

    A shard holds two chunks of each sequence: the n-th from its start and the n-th from its end.
    """
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    if packed_seq_params is None:
        bounds = torch.arange(2, device=shard.device) * len(shard)
    else:
        bounds = packed_seq_params.cu_seqlens_q.long() // group.size()
    starts, ends = bounds[:-1], bounds[1:]
    middles, rank = (starts + ends) // 2, group.rank()
    heads = gather_from_sequence_parallel_region(torch.stack([shard[starts], shard[middles]])[None], group=group)
    after_first = heads[rank + 1, 0] if rank + 1 < group.size() else heads[rank, 1]
    after_second = heads[rank - 1, 1] if rank else torch.zeros_like(after_first)
    return shard.roll(-1, 0).index_put((middles - 1,), after_first).index_put((ends - 1,), after_second)
