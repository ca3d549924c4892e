"""Find the tensors of a checkpoint that no rank has loaded into a weight.

Pipeline and expert ranks read different tensors. Each rank therefore leaves a list of what it has read in the
rendezvous store, and the rank that arrives last combines the lists. No rank depends on another rank's arrival.
"""

import base64
import re
import zlib
from dataclasses import dataclass, field

from swift_guard.cluster import attempt
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import logger, warn_once
from swift_guard.models import meta_model, tensor_names
from swift_guard.upstream import Config, dist, np

# Rank 0 tries to arrive last, so that the warning is in its log. It would soon have to wait for the others anyway.
_PATIENCE_SECONDS = 20

# The check `transformers` recognises the warning by this beginning.
WARNING_START = 'No weight took '

_COPY_IN_MTP = re.compile(r'\.(embed_tokens|shared_head\.head)\.weight$')


@dataclass
class Load:
    """What one rank did with the tensors of one checkpoint."""

    folder: str
    offered: set[str] = field(default_factory=set)  # every name in the checkpoint
    read: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # read, but dropped by a module that has no such weight


def report(load: Load, config: Config) -> None:
    """Log the unused tensors on one of the ranks. Every rank calls this after its own load."""
    combined = _combine_ranks(load)
    if combined is None:
        return
    unused = (combined.offered - combined.read) | combined.refused
    if not unused:
        return

    lost = unused - _harmless(unused, combined, config)
    if lost:
        lost -= meta_model.ignored_on_load(lost, config.hf_config)
    if unused - lost:
        logger.info(f'This job does not use these tensors of {load.folder}: {tensor_names.listed(unused - lost)}.')
    if lost:
        warn_once(
            f'{WARNING_START}{len(lost):,} of the tensors in {load.folder}: {tensor_names.listed(lost)}. The job runs '
            'without them, so its model may differ from the checkpoint. Check that the config and the LoRA flags match '
            'the checkpoint. If they do, mcore-bridge does not support these weights.'
        )


def _harmless(unused: set[str], load: Load, config: Config) -> set[str]:
    """Return the unused tensors that a job with this config is known not to need."""
    harmless = {name for name in unused if tensor_names.HARMLESS.search(name)}

    is_tied = not config.untie_embeddings_and_output_weights
    if is_tied or config.task_type in ('seq_cls', 'embedding'):
        harmless.update(name for name in unused if tensor_names.OUTPUT_LAYER.search(name))
    if getattr(config, 'language_model_only', False):
        harmless.update(name for name in unused if tensor_names.TOWER.search(name))

    in_mtp = tensor_names.in_mtp_layers(load.offered)
    trained_mtp_layers = {tensor_names.layer_of(name) for name in in_mtp & load.read}
    for name in in_mtp & unused:
        if tensor_names.layer_of(name) not in trained_mtp_layers or _COPY_IN_MTP.search(name):
            harmless.add(name)
    return harmless


def _combine_ranks(load: Load) -> Load | None:
    """On the rank that arrives last, return what all ranks have done together. On the other ranks, return None."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return load
    world_size = dist.get_world_size()
    names = sorted(load.offered)
    checksum = zlib.crc32('\n'.join(names).encode())

    store = attempt.store('weight-names')
    was_read = [name in load.read for name in names]
    store.set(str(dist.get_rank()), {'checksum': checksum, 'read': _pack(was_read), 'refused': sorted(load.refused)})
    may_have_news = bool(load.refused) or not all(was_read)
    if dist.get_rank() == 0 and may_have_news:
        wait_until(lambda: store.count('arrived') == world_size - 1, _PATIENCE_SECONDS)
    if store.add('arrived', 1) != world_size:
        return None

    entries = store.get_many([str(rank) for rank in range(world_size)])
    if any(entry['checksum'] != checksum for entry in entries):
        return None  # A plugin has loaded different checkpoints on different ranks.
    combined = Load(load.folder, load.offered)
    for entry in entries:
        combined.refused.update(entry['refused'])
    for packed in {entry['read'] for entry in entries}:  # Replicas have read the same tensors.
        combined.read.update(names[index] for index in _true_indices(packed))
    return combined


def _pack(flags: list[bool]) -> str:
    """Return the flags as a short text. The largest checkpoints have about 100,000 tensors."""
    return base64.b64encode(zlib.compress(bytes(flags))).decode()


def _true_indices(packed: str) -> list[int]:
    flags = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)
    return np.flatnonzero(flags).tolist()
