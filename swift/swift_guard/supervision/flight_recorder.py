"""Find the collective in which this rank waits, from torch's flight recorder.

On an accelerator a collective is asynchronous. The Python stack shows only the later point at which the host waits for
the device, so the stack cannot name the collective. The flight recorder lists the recent collectives and their states.
"""

import json
import sys
from typing import NamedTuple

from swift_guard.upstream import Json

# The module and the name of each function that can dump the recorder. Which of them exist depends on the build.
_DUMP_FUNCTIONS = (
    ('torch_npu._C._distributed_c10d', '_dump_hccl_trace_json'),
    ('torch._C._distributed_c10d', '_dump_nccl_trace_json'),
    ('torch._C._distributed_c10d', '_dump_fr_trace_json'),
)
_END_OF_BATCH = 'coalesced'  # the name of the entry that follows a batch of sends and receives


class _Operation(NamedTuple):
    process_group: object
    name: str


def pending_collective() -> str:
    """Return the name of this rank's oldest unfinished collective, or '' if none is known."""
    for module_name, function_name in _DUMP_FUNCTIONS:
        dump = getattr(sys.modules.get(module_name), function_name, None)
        if dump is None:
            continue
        # Ask for the finished entries too, because only those show that a batch has finished.
        trace = json.loads(dump(onlyActive=False))
        name = oldest_pending(trace.get('entries', []))
        if name:
            return name
    return ''


def oldest_pending(entries: list[Json]) -> str:
    """Return the name of the oldest unfinished operation among the recorder's entries, or ''.

    The members of a batch keep the state `scheduled` forever. One more entry follows them, and has the batch's state.
    See https://github.com/pytorch/pytorch/issues/137969.
    """
    pending: list[_Operation] = []
    for entry in entries:
        process_group = entry.get('process_group')
        name = _operation_name(entry['profiling_name'])
        is_finished = entry.get('retired') or entry.get('state') == 'completed'
        if not is_finished:
            pending.append(_Operation(process_group, name))
        elif name == _END_OF_BATCH:
            pending = [operation for operation in pending if operation.process_group != process_group]
    return pending[0].name if pending else ''


def _operation_name(profiling_name: str) -> str:
    """Turn `nccl:send 0->1` into `send`, and `nccl:_all_gather_base` into `all_gather_base`."""
    _, _, operation = profiling_name.partition(':')
    name, _, _ = operation.partition(' ')
    return name.strip('_')
