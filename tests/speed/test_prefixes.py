"""The map between packed and distinct tokens keeps each prefix once, and loses no token."""

import numpy as np
import pytest
import torch

from swift_guard.common import prefixes


def arrays(*texts):
    return [np.array([ord(letter) for letter in text]) for text in texts]


def packed_batch(*texts, **others):
    tokens = torch.from_numpy(np.concatenate(arrays(*texts)))[None]
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    return {'input_ids': tokens, 'position_ids': positions, **others}


def test_a_pair_keeps_its_prompt_once():
    token_map = prefixes.map_tokens(arrays('ABCx', 'ABCyz'))
    assert token_map.packed_of_distinct.tolist() == [0, 1, 2, 3, 7, 8]
    assert token_map.distinct_of_packed.tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 5]
    assert token_map.boundaries.tolist() == [0, 4, 6]


@pytest.mark.parametrize('texts', [(), ('ABC',), ('ABC', 'xBC'), ('A', 'A'), ('A' + 'x' * 30, 'A' + 'y' * 30)])
def test_few_or_no_repeats_give_no_map(texts):
    assert prefixes.map_tokens(arrays(*texts)) is None


def test_equal_sequences_keep_one_token_each():
    assert prefixes.repeated_lengths(arrays('ABCD', 'ABCD', 'ABCD')) == [0, 3, 3]


@pytest.mark.parametrize('multiple', [1, 2, 8])
def test_a_token_stands_only_for_tokens_with_the_same_history(multiple):
    generator = np.random.default_rng(multiple)
    maps = 0
    for _ in range(200):
        sequences = [generator.integers(2, size=generator.integers(1, 9)) * 257 for _ in range(8)]
        token_map = prefixes.map_tokens(sequences, multiple)
        if token_map is None:
            continue
        maps += 1
        histories = [tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))]
        stand_ins = token_map.packed_of_distinct[token_map.distinct_of_packed]
        assert [histories[index] for index in stand_ins] == histories
        assert (token_map.packed_tokens - token_map.distinct_tokens) % multiple == 0
        if multiple == 1:  # only a sequence's last token may be computed more than once
            assert token_map.distinct_tokens <= len(set(histories)) + len(sequences)
    assert maps > 100


def test_a_batch_is_split_at_each_position_0():
    sequences = prefixes.sequences_of(packed_batch('ABCx', 'ABCyz', channel=['a', 'b']))
    assert prefixes.repeated_lengths(sequences) == [0, 3]


def test_equal_tokens_at_other_positions_are_not_repeats():
    batch = packed_batch('ABCx', 'ABCyz')
    batch['position_ids'][0, 6:] += 10
    assert sum(prefixes.repeated_lengths(prefixes.sequences_of(batch))) == 2


@pytest.mark.parametrize('media', [torch.zeros(2, 3), [[torch.zeros(3)], []]], ids=['tensor', 'lists'])
def test_a_batch_with_media_has_no_sequences(media):
    assert prefixes.sequences_of(packed_batch('ABCx', 'ABCyz', pixel_values=media)) == []
