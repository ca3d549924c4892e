"""HCCL's collectives, carried by gloo through host views of the same memory."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map

from tests.harness.fake_npu.runtime import host_view

_COLLECTIVES = (
    'allreduce',
    'allgather',
    '_allgather',
    'all_gather',
    'alltoall',
    'all_to_all',
    'broadcast',
    'gather',
    'scatter',
    'reduce',
    '_reduce_scatter',
    'send',
    'recv',
    '_get_backend',
)


def _on_the_host(value):
    return torch.device('cpu') if isinstance(value, torch.device) else host_view(value)


def _through_gloo(method):
    def call(group, *args, **kwargs):
        return method(group, *tree_map(_on_the_host, args), **tree_map(_on_the_host, kwargs))

    call.__name__ = method.__name__
    return call


class ProcessGroupHCCL:
    class Options:
        def __init__(self, **options):
            self.hccl_config = {}


def _for_gloo(value):
    if isinstance(value, ProcessGroupHCCL.Options):
        return None
    return 'gloo' if type(value) is str and 'hccl' in value else value


def _with_gloo(create):
    @functools.wraps(create)
    def call(*args, **kwargs):
        return create(*map(_for_gloo, args), **{**tree_map(_for_gloo, kwargs), 'device_id': None})

    return call


def install():
    """Make every process group that asks for HCCL use gloo."""
    for name in vars(dist.ProcessGroup).copy():
        if name.startswith(_COLLECTIVES):
            setattr(dist.ProcessGroup, name, _through_gloo(getattr(dist.ProcessGroup, name)))
    dist.init_process_group = _with_gloo(dist.init_process_group)
    distributed_c10d._new_group_with_tag = _with_gloo(distributed_c10d._new_group_with_tag)
    dist.is_hccl_available = lambda: True
