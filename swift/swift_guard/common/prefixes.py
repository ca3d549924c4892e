"""Find the tokens of a packed micro-batch that repeat the beginning of another sequence.

In a causal model, equal prefixes have equal activations, so share-prefix computes them once. Balancing, the throughput
figures and `plan` count the same tokens with this module. Everything here runs on the host.

    packed tokens    A B C x   A B C y z    two sequences, with 9 tokens
    distinct tokens  A B C x         y z    6 tokens
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from swift_guard.upstream import ROLLOUT_METHODS, Arguments, Array, Batch, Config, Tensor, later_flag, np

# A batch with any other tensor may hold media. Equal placeholder tokens do not mean equal images, audio or videos.
_KEYS_OF_TEXT_BATCHES = frozenset(
    {
        'input_ids',
        'labels',
        'loss_scale',
        'position_ids',
        'text_position_ids',
        'attention_mask',
        'attention_mask_2d',
        'mm_token_type_ids',
        'cu_seq_lens_q',
        'cu_seq_lens_k',
        'max_length_q',
        'max_length_k',
        'margin',
    }
)

_KEYS_OF_OUR_PATCHES = 'swift_guard_'  # their names begin like this
# Sharing copies attention's inputs, and keeps its output twice. Below this share of repeated tokens, that costs more
# time and memory than sharing saves.
MIN_REPEATED_SHARE = 0.05
_BALANCING_BY_LOSS = ('none', 'aux_loss', 'seq_aux_loss', 'global_aux_loss')


@dataclass(frozen=True)
class TokenMap:
    """How a micro-batch's packed tokens and its distinct tokens correspond. The fields hold indices."""

    distinct_of_packed: Array  # for each packed token, the distinct token that stands for it
    packed_of_distinct: Array  # for each distinct token, the packed token that it was taken from
    boundaries: Array  # where each sequence's own tokens begin among the distinct tokens, and where the last ones end

    @property
    def packed_tokens(self) -> int:
        return len(self.distinct_of_packed)

    @property
    def distinct_tokens(self) -> int:
        return len(self.packed_of_distinct)


def common_length(first: Array, second: Array) -> int:
    """Return the length of the prefix that two arrays of token ids have in common."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    if len(differences):
        return int(differences[0])
    return length


def _sorted_order(sequences: Sequence[Array]) -> list[int]:
    """Return an order in which each sequence has at least as much in common with the one before as with any earlier."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def repeated_lengths(sequences: Sequence[Array], multiple: int = 1) -> list[int]:
    """Return how many leading tokens each sequence can take from another. The sequences are arrays of one dtype.

    Every sequence keeps at least one token of its own. The total is rounded down to a multiple of `multiple`, so that
    the distinct tokens need no padding where the packed tokens need none.
    """
    repeated = [0] * len(sequences)
    for previous, index in pairwise(_sorted_order(sequences)):
        repeated[index] = common_length(sequences[previous], sequences[index][:-1])

    excess = sum(repeated) % multiple
    for index, length in enumerate(repeated):
        given_up = min(excess, length)
        repeated[index] -= given_up
        excess -= given_up
    return repeated


def _holds_tensors(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_tensors(item) for item in value)
    return hasattr(value, 'shape')


def find_media(batch: Batch) -> str | None:
    """Return the key of an entry that holds media or any other unknown tensors, or None for a batch of text."""
    for key, value in batch.items():
        is_known = key in _KEYS_OF_TEXT_BATCHES or key.startswith(_KEYS_OF_OUR_PATCHES)
        if not is_known and _holds_tensors(value):
            return key
    return None


def sequences_of(batch: Batch) -> list[Array]:
    """Return each sequence of a collated, padding-free micro-batch, with one number for each token and its position.

    Return an empty list if the batch cannot share prefixes: it has media, is padded, or is not on the host.
    """
    tokens = batch.get('input_ids')
    positions = batch.get('text_position_ids')
    if positions is None:
        positions = batch.get('position_ids')
    if tokens is None or positions is None or tokens.device.type != 'cpu':
        return []
    if tokens.shape != positions.shape or tokens.shape[0] != 1:
        return []
    if find_media(batch):
        return []

    starts = (positions[0].numpy() == 0).nonzero()[0].tolist()
    if starts[:1] != [0]:
        return []
    # A template may number the tokens in its own way. Equal tokens at other positions are not equal for the model.
    model_positions = batch.get('position_ids')
    if model_positions is None:
        model_positions = positions
    position_sums = model_positions.numpy().reshape(-1, tokens.shape[1]).sum(axis=0)
    row = tokens[0].numpy() + (position_sums.astype(np.int64) << 32)
    return [row[start:end] for start, end in pairwise([*starts, len(row)])]


def with_next_labels(sequences: Sequence[Array], labels: Tensor) -> list[Array]:
    """Return the sequences with a second column, which holds the label that each token predicts.

    The copies of a token have the same loss only if they have the same label. The last token of a prompt has not.
    """
    next_labels = np.roll(labels[0].numpy(), -1)
    starts = np.cumsum([len(sequence) for sequence in sequences[:-1]])
    return [np.stack(columns, axis=1) for columns in zip(sequences, np.split(next_labels, starts), strict=True)]


def head_is_shareable(config: Config) -> bool:
    """Return whether the model's head gives each token's loss by itself. MTP's layers mix the tokens again."""
    return getattr(config, 'task_type', 'causal_lm') == 'causal_lm' and not config.mtp_num_layers


def map_tokens(sequences: Sequence[Array], multiple: int = 1) -> TokenMap | None:
    """Return the map between the packed and the distinct tokens of these sequences, or None if too few repeat."""
    repeated = repeated_lengths(sequences, multiple)
    lengths = np.array([len(sequence) for sequence in sequences])
    if sum(repeated) <= MIN_REPEATED_SHARE * lengths.sum():
        return None
    packed_ends = lengths.cumsum()
    boundaries = np.concatenate([[0], (lengths - repeated).cumsum()])

    distinct_of_packed = np.empty(packed_ends[-1], dtype=np.int64)
    is_own = np.ones(packed_ends[-1], dtype=bool)
    previous_start = 0
    for index in _sorted_order(sequences):
        start = packed_ends[index] - lengths[index]
        own_start = start + repeated[index]
        distinct_of_packed[start:own_start] = distinct_of_packed[previous_start : previous_start + repeated[index]]
        distinct_of_packed[own_start : packed_ends[index]] = np.arange(boundaries[index], boundaries[index + 1])
        is_own[start:own_start] = False
        previous_start = start
    return TokenMap(distinct_of_packed, is_own.nonzero()[0], boundaries.astype(np.int32))


def obstacle_in_flags(args: Arguments, config: Config) -> str | None:
    """Return why a job with these flags and this Megatron config cannot share prefixes, or None.

    The model's layer classes are a second condition, which share-prefix checks when the model has been built.
    """
    if args.rlhf_type in ROLLOUT_METHODS:
        return f'{args.rlhf_type.upper()} builds its batches on the device, where reading the tokens would be a sync'
    if not args.padding_free:
        return 'the batches are padded. Sharing needs --padding_free true'
    if args.context_parallel_size > 1:
        return 'context parallelism puts the copies of a prefix on different ranks'
    if config.hidden_dropout or config.attention_dropout or config.moe_input_jitter_eps:
        return 'dropout or router jitter gives each copy of a prefix other activations'
    if config.moe_expert_capacity_factor is not None:
        return 'with --moe_expert_capacity_factor, an expert may drop one copy of a token and keep another'
    for kind in np.atleast_1d(config.moe_router_load_balancing_type):  # one name, or a list of names
        if kind not in _BALANCING_BY_LOSS:
            return f"with --moe_router_load_balancing_type {kind}, a token's experts depend on the other tokens"
    if later_flag(args, 'use_megatron_fsdp'):
        return 'with --use_megatron_fsdp true, a layer cannot be tested before the first step'
    if config.tp_comm_overlap:
        return 'with --tp_comm_overlap true, every micro-batch must have the same number of tokens'
    if config.apply_rope_fusion:
        return 'with --apply_rope_fusion true, the kernel counts the positions of each sequence from 0'
    if config.overlap_moe_expert_parallel_comm:
        return "with overlap_moe_expert_parallel_comm, Megatron's schedule calls the layers by itself"
    if config.cuda_graph_impl != 'none':
        return 'CUDA graphs need the same number of tokens in every micro-batch'
    return None
