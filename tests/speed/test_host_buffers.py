"""A save's host memory is used again, but never while a tensor still needs it."""

import mmap
import sys
from pathlib import Path

import pytest

from swift_guard.speed import host_buffers
from tests.harness.ranks import in_process

pytestmark = pytest.mark.skipif(sys.platform != 'linux', reason="These tests read Linux's memory statistics.")
SIZE = 64 * 2**20


def new_tensor():
    import torch

    return host_buffers.in_place_of(torch.empty(SIZE, dtype=torch.uint8))


def use_buffers_in_turn():
    import resource

    def faults_of_filling(tensor):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        tensor.fill_(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    first = new_tensor()
    address = first.data_ptr()
    faults_when_new = faults_of_filling(first)
    view = first[100:].numpy()
    del first

    second = new_tensor().zero_()
    assert second.data_ptr() != address
    assert view.all()
    assert host_buffers.is_in_a_buffer(second[100:])
    assert not host_buffers.is_in_a_buffer(second.clone())
    del view

    third = new_tensor()
    assert third.data_ptr() == address
    assert faults_of_filling(third) < faults_when_new / 4


def test_memory_is_used_again_only_after_its_last_view_is_freed():
    in_process(use_buffers_in_turn)


def bytes_that_the_kernel_may_take():
    _, _, rest = Path('/proc/self/smaps_rollup').read_text().partition('LazyFree:')
    return int(rest.split()[0]) * 1024


def free_and_use_again():
    tensor = new_tensor().fill_(1)
    in_use = bytes_that_the_kernel_may_take()
    del tensor
    unused = bytes_that_the_kernel_may_take()
    tensor = new_tensor().fill_(2)
    used_again = bytes_that_the_kernel_may_take()
    del tensor
    return in_use, unused, used_again


def test_the_kernel_may_take_unused_memory_back():
    in_use, unused, used_again = in_process(free_and_use_again)
    assert unused > 0.9 * SIZE
    assert max(in_use, used_again) < 0.1 * SIZE


def free_where_the_kernel_refuses():
    mmap.MADV_FREE = -1
    new_tensor().fill_(1)
    return bool(new_tensor().any())  # Only new memory is zero.


def test_no_memory_is_kept_if_the_kernel_could_not_take_it_back():
    assert not in_process(free_where_the_kernel_refuses)
