"""Save the same weights several times in one job, with and without the patches that speed a save up, and watch.

On CPU ranks the device is the host, so `.to('cpu')` copies nothing. The counts here are those of an accelerator:

- Each such request for a tensor that is not yet in host memory counts as a copy to the host.
- The output of each `copy_`, `clone`, `cat`, `stack` and converting `to` counts, on the device or on the host. torch
  carries out `contiguous`, a `reshape` that copies and an assignment to a slice with these operators.
- In the saver, a tensor counts if it is not contiguous. The portable backend's clone there does not count, because it
  only stands in for the copy to the host. What collectives move and what is written to the file do not count either.
"""

import hashlib
import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

from swift_guard.speed import host_buffers
from tests.harness.probes import count_as_upstream
from tests.harness.tensors import weight_file_hashes
from tests.harness.training import train, without

SAVE_PATCHES = ('expert-join', 'host-copies', 'save-threads')
COPYING_OPERATORS = {'aten::copy_', 'aten::clone', 'aten::cat', 'aten::stack', 'aten::_to_copy'}
SMALL_CHUNK_BYTES = 7000  # makes the bridge gather a tiny model's weights in chunks, as it does those of a large model


@dataclass
class Save:
    """What one rank did in one save."""

    copied: int = 0  # bytes
    requested_on_host: int = 0  # the part of `copied` for which the bridge called `.to('cpu')` or `.cpu()`
    saved: int = 0  # bytes
    names: list = field(default_factory=list)  # in the order in which they were saved, which decides the shards
    collectives: list = field(default_factory=list)  # each is an operator with the shapes of its tensors
    threads: set = field(default_factory=set)
    files: dict = field(default_factory=dict)  # the hashes, on rank 0
    for_rollouts: list = field(default_factory=list)  # what `export_weights` then yields, as GRPO calls it


@contextmanager
def _counting(save):
    import torch
    from mcore_bridge.utils.safetensors import StreamingSafetensorSaver
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    on_host = {}  # holds the tensors too, so that no other tensor gets the same address

    class Transfers(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            result = func(*args, **kwargs)
            # The portable backend turns 'cuda' into a `torch.device`, so only a request for the host has this string.
            names_host = any(isinstance(value, str) and value == 'cpu' for value in (*args, *kwargs.values()))
            if func.__name__ == 'empty' and names_host:
                on_host[result.untyped_storage().data_ptr()] = result
            is_transfer = func.__name__ == 'cpu' or (func.__name__ == 'to' and names_host)
            if is_transfer and result.untyped_storage().data_ptr() not in on_host:
                save.copied += result.nbytes
                save.requested_on_host += result.nbytes
            return result

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func._schema.name in COPYING_OPERATORS:
                save.copied += result.nbytes
                save.threads.add(torch.get_num_threads())
            elif func.namespace == 'c10d':
                shapes = [tuple(leaf.shape) for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
                save.collectives.append((func._schema.name, shapes))
            return result

    add_tensor = StreamingSafetensorSaver.add_tensor
    in_place_of = host_buffers.in_place_of

    def note_buffer(empty):
        tensor = in_place_of(empty)
        if empty.untyped_storage().data_ptr() in on_host:
            on_host[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def note_tensor(saver, name, tensor):
        copied = save.copied
        requested_on_host = save.requested_on_host
        add_tensor(saver, name, tensor)
        save.copied = copied
        save.requested_on_host = requested_on_host
        if saver.is_save_rank:
            save.names.append(name)
            save.saved += tensor.nbytes
            if not tensor.is_contiguous():
                save.copied += tensor.nbytes

    with (
        mock.patch.object(StreamingSafetensorSaver, 'add_tensor', note_tensor),
        mock.patch.object(host_buffers, 'in_place_of', note_buffer),
        Transfers(),
        Operators(),
    ):
        yield


def _export_for_rollouts(trainer):
    import torch

    exported = []
    for name, tensor in trainer.bridge.export_weights(trainer.unwrapped_models):
        content = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        exported.append((name, tensor.shape, tensor.dtype, hashlib.sha256(content).hexdigest()))
    return exported


def _save_each_way(ways, before_saving):
    import torch.distributed as dist
    from swift.megatron.trainers.base import BaseMegatronTrainer

    save_checkpoint = BaseMegatronTrainer.save_checkpoint
    saves = {}

    def save_once(trainer):
        save = Save()
        output_dir = Path(trainer.args.output_dir)
        if dist.get_rank() == 0:
            for folder in output_dir.glob('checkpoint-*'):
                shutil.rmtree(folder)
        dist.barrier()
        with _counting(save):
            save_checkpoint(trainer)
        if dist.get_rank() == 0:
            save.files = weight_file_hashes(output_dir)
        save.for_rollouts = _export_for_rollouts(trainer)
        return save

    def save_repeatedly(trainer):
        before_saving(trainer)
        trainer.bridge.save_weights = partial(_save_only_weights, trainer.bridge.save_weights)
        usual_chunk_bytes = getattr(trainer.bridge, 'export_chunk_bytes', None)
        for name, env in ways.items():
            trainer.bridge.export_chunk_bytes = SMALL_CHUNK_BYTES if 'chunks' in name else usual_chunk_bytes
            with mock.patch.dict(os.environ, without('checkpoint-checksums', env.get('SWIFT_GUARD_DISABLE', ''))):
                saves[name] = save_once(trainer)

    count_as_upstream(__file__)
    BaseMegatronTrainer.save_checkpoint = save_repeatedly
    return lambda: saves


def _save_only_weights(save_weights, *args, **kwargs):
    """Leave out the config and the processor, for which the first save would build a model within the count."""
    save_weights(*args, **{**kwargs, 'processor': None})


def _change_nothing(trainer):
    pass


def saves_of(flags, folder, ways=None, before_saving=_change_nothing, **job_options):
    """Train for one step, and save in each way. Return a dictionary of each way's `Save`, for each rank.

    `ways` maps a name to `without(...)` or `{}`. If the name contains 'chunks', weights are gathered in chunks.
    """
    all_off = without(*SAVE_PATCHES)
    ways = ways or {'off': all_off, 'on': {}, 'off in chunks': all_off, 'on in chunks': {}}
    run = train({**flags, 'train_iters': 1}, folder, partial(_save_each_way, ways, before_saving), **job_options)
    return run.job.succeeded().results


def assert_same_results(by_rank):
    """Assert that each way writes the same files and exports the same tensors, with the same collectives."""
    assert by_rank[0]['off'].files
    for saves in by_rank:
        for name, save in saves.items():
            unpatched = saves['off in chunks' if 'chunks' in name else 'off']
            assert save.files == saves['off'].files, name
            assert save.names == unpatched.names, name
            assert save.for_rollouts == unpatched.for_rollouts, name
            assert save.collectives == unpatched.collectives, name
