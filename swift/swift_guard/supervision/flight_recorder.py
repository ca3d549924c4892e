"""The collective that a rank waits in. On an accelerator its stack shows only where the host next waits."""

import json
import sys

from swift_guard.upstream import Json

_DUMPS = (
    ('torch_npu._C._distributed_c10d', '_dump_hccl_trace_json'),
    ('torch._C._distributed_c10d', '_dump_nccl_trace_json'),
    ('torch._C._distributed_c10d', '_dump_fr_trace_json'),
)
_BATCH = 'coalesced'


def pending_collective() -> str:
    for module, name in _DUMPS:
        dump = getattr(sys.modules.get(module), name, None)
        # Finished entries too: they are all that tells that a batch is over.
        if dump and (pending := oldest_pending(json.loads(dump(onlyActive=False)).get('entries', []))):
            return pending
    return ''


def oldest_pending(entries: list[Json]) -> str:
    """The members of a batch stay `scheduled` for ever, and one entry after them has the state of them all.

    https://github.com/pytorch/pytorch/issues/137969
    """
    pending: list[tuple[object, str]] = []
    for entry in entries:
        group = entry.get('process_group')
        name = entry['profiling_name'].partition(':')[2].partition(' ')[0].strip('_')  # as in `nccl:send 0->1`
        if not entry.get('retired') and entry.get('state') != 'completed':
            pending.append((group, name))
        elif name == _BATCH:
            pending = [each for each in pending if each[0] != group]
    return pending[0][1] if pending else ''
