"""Run each layer on a short made-up batch, with and without sharing, and compare the outputs.

The list of safe classes cannot see a change inside a class, such as in a new release. This check can. Each layer gets
the same input, because over many layers in 16 bits, rounding errors would grow as large as a fault.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from swift_guard import get_device
from swift_guard.common import prefixes
from swift_guard.speed.share_prefix import layout
from swift_guard.upstream import Array, Model, PackedSeqParams, Tensor, Trainer, np, swift, torch

_PREFIXES = 4
_SEQUENCES = 16  # so each prefix begins four sequences
_LENGTH = 32  # tokens per sequence, unless the job needs a multiple of a larger number
_PREFIX_SHARE = 0.75
# The inputs are as small as embeddings, so that a layer's output is mostly the layer's own work, and not its input.
_INPUT_SCALE = 0.02
# The relative error of a token's output. Rounding stays far below these limits, and a missed mixer gives about 1.
_TOLERANCE_IN_FP32 = 1e-3
_TOLERANCE_IN_16_BITS = 5e-2


def _make_sequences(multiple: int) -> Array:
    """Return one row of token ids per sequence. The packed and the distinct tokens are both divisible by `multiple`."""
    length = math.lcm(_LENGTH, multiple)
    prefix_length = int(length * _PREFIX_SHARE)
    numbers = np.arange(_SEQUENCES)[:, None]
    return np.where(np.arange(length) < prefix_length, numbers % _PREFIXES, _PREFIXES + numbers)


def _prepare(trainer: Trainer, model: Model, sequences: Array) -> tuple[PackedSeqParams, Tensor | None]:
    """Return the batch's packed parameters and each token's rotary embedding, as upstream makes them."""
    tokens = torch.from_numpy(sequences).view(1, -1)
    positions = torch.arange(sequences.shape[1]).repeat(1, _SEQUENCES)
    data = {'input_ids': tokens, 'labels': tokens.clone(), 'position_ids': positions}
    # KTO's trainer overrides this method, for its own kind of batch.
    batch = swift.megatron.trainers.base.BaseMegatronTrainer._prepare_batch(trainer, data, model.vp_stage)
    packed = batch['packed_seq_params']
    positions = batch['position_ids']

    if model.position_embedding_type == 'mrope':
        return packed, model._get_rotary_pos_emb(None, positions.expand(3, -1, -1), packed)[0]
    by_position = model._get_rotary_pos_emb(None, positions, packed)[0]
    if by_position is None:
        return packed, None
    return packed, by_position[positions[0]]


def _make_input(model: Model, token_map: prefixes.TokenMap) -> Tensor:
    """Return hidden states that are equal for the copies of a token. The job's random state is not used."""
    generator = torch.Generator().manual_seed(0)
    distinct = _INPUT_SCALE * torch.randn(token_map.distinct_tokens, 1, model.config.hidden_size, generator=generator)
    index = torch.from_numpy(token_map.distinct_of_packed)
    if model.config.sequence_parallel:
        index = layout.own_shard(index)
    return distinct[index].to(get_device(), model.config.params_dtype)


@contextmanager
def _evaluating(decoder: Model) -> Iterator[None]:
    """Run the block without gradients and in evaluation mode, so that the routers count nothing."""
    modes = {module: module.training for module in decoder.modules()}
    decoder.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():  # a module comes before its children, so each ends in its own mode
            module.train(training)


def _typical_error(shared: Tensor, expected: Tensor, length: int) -> float:
    """Return the error at the worst position. Each position's error is the median over the sequences.

    Rounding can send a single token to another expert, which the median ignores. A fault shows in most sequences.
    """
    errors = (shared.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    return float(np.median(errors.cpu().numpy().reshape(-1, length), axis=0).max())


def _gathered(output: Tensor, model: Model) -> Tensor:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    if model.config.sequence_parallel:
        return gather_from_sequence_parallel_region(output)
    return output


def find_difference(trainer: Trainer, model: Model, multiple: int, run_alone: Callable[..., Tensor]) -> str | None:
    """Describe the first layer of this model whose output changes with sharing, or return None.

    `run_alone(decoder, layer, hidden_states, **arguments)` must run the decoder as if it had only that layer.
    All ranks of a pipeline stage must call this function, because the layers start collectives.
    """
    sequences = _make_sequences(multiple)
    token_map = prefixes.map_tokens(list(sequences), multiple)
    assert token_map is not None
    plain, rotary = _prepare(trainer, model, sequences)
    sharing = copy.copy(plain)
    sharing.cu_seqlens_q = plain.cu_seqlens_q.clone()  # the map is a note on this tensor
    layout.attach(sharing.cu_seqlens_q, token_map, model.config)
    hidden = _make_input(model, token_map)
    decoder = model.decoder

    def output_of(layer: Model, packed: PackedSeqParams) -> Tensor:
        output = run_alone(decoder, layer, hidden, attention_mask=None, rotary_pos_emb=rotary, packed_seq_params=packed)
        return _gathered(output, model)

    # Every layer runs, whatever the earlier ones gave, so that no rank leaves its peers waiting in a collective.
    errors = {}
    with _evaluating(decoder):
        for layer in decoder.layers:
            expected = output_of(layer, plain)
            errors[layer.layer_number] = _typical_error(output_of(layer, sharing), expected, sequences.shape[1])

    tolerance = _TOLERANCE_IN_FP32 if hidden.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    for number, error in errors.items():
        if not error <= tolerance:
            return (
                f'on a test batch, sharing changed the output of layer {number} by {error:.1%} (limit {tolerance:.1%})'
            )
    return None
