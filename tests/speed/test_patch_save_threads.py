"""A save gets several threads, and writes the same bytes with them."""

import os

import pytest

from swift_guard.speed import cores
from tests.harness.saving import assert_same_results, saves_of
from tests.harness.training import without

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason='it needs two cores')


@needs_two_cores
def test_only_the_save_gets_more_threads(sft, tmp_path):
    by_rank = saves_of(sft, tmp_path, {'on': {}, 'off': without('save-threads')})
    assert_same_results(by_rank)
    assert max(by_rank[0]['on'].threads) > 1
    assert by_rank[0]['off'].threads == {1}  # this save came second, so the patch has restored the number


@needs_two_cores
@pytest.mark.long
def test_lora_is_merged_with_one_thread_on_a_cpu(sft, tmp_path):
    (saves,) = saves_of({**sft, 'tuner_type': 'lora', 'merge_lora': True}, tmp_path, {'on': {}})
    assert saves['on'].threads == {1}


@pytest.mark.parametrize(
    'available, ranks, share, for_writer', [(128, 8, 8, 8), (32, 8, 4, 8), (12, 8, 1, 5), (2, 4, 1, 1), (2, 1, 2, 2)]
)
def test_the_writer_gets_the_cores_that_waiting_ranks_leave(monkeypatch, available, ranks, share, for_writer):
    monkeypatch.setattr(cores, 'available', lambda: available)
    monkeypatch.setenv('LOCAL_WORLD_SIZE', str(ranks))
    assert cores.share_of_rank() == share
    assert cores.left_by_waiting_ranks() == for_writer
