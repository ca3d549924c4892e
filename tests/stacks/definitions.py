"""The stacks that `make test-stacks` builds. scripts/stacks.py writes their results into the docs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stack:
    """A version of Python with one set of releases of ms-swift and its libraries."""

    name: str
    python: str
    # With no pins, the stack is whatever an install of swift-guard brings into an empty environment.
    pins: tuple[str, ...] = ()
    # Libraries that are not pinned are the newest of this date, as a user of that time would have had them.
    date: str | None = None


STACKS = [
    # The libraries of https://github.com/modelscope/ms-swift/issues/8234. mcore-bridge did not exist yet.
    # The trl of that time cannot be imported with transformers 5.3.
    Stack(
        'ms-swift-4.0',
        '3.10',
        ('ms-swift==4.0.2', 'megatron-core==0.15.3', 'torch==2.10.0', 'transformers==5.2.0'),
        '2026-03-15',
    ),
    Stack(
        'ms-swift-4.1',
        '3.10',
        ('ms-swift==4.1.3', 'mcore-bridge==1.0.2', 'megatron-core==0.16.1', 'torch==2.10.0'),
        '2026-04-26',
    ),
    Stack(
        'ms-swift-4.2',
        '3.10',
        ('ms-swift==4.2.3', 'mcore-bridge==1.4.2', 'megatron-core==0.16.1', 'torch==2.10.0'),
        '2026-06-01',
    ),
    Stack(
        'ms-swift-4.3',
        '3.12',
        ('ms-swift==4.3.2', 'mcore-bridge==1.4.3', 'megatron-core==0.17.1', 'torch==2.10.0'),
        '2026-06-30',
    ),
    Stack(
        'ms-swift-4.4',
        '3.12',
        ('ms-swift==4.4.2', 'mcore-bridge==1.5.2', 'megatron-core==0.18.2', 'torch==2.10.0'),
        '2026-07-22',
    ),
    Stack(
        'ms-swift-4.5',
        '3.12',
        ('ms-swift==4.5.3', 'mcore-bridge==1.6.4', 'megatron-core==0.19.0', 'torch==2.10.0'),
        '2026-09-09',
    ),
    # The stack of https://github.com/modelscope/ms-swift/issues/9123. Its torch is too old for the simulated NPU.
    Stack(
        'reported-crash',
        '3.10',
        ('ms-swift==4.1.3', 'mcore-bridge==1.0.2', 'megatron-core==0.15.3', 'torch==2.8.0'),
        '2026-04-26',
    ),
    # The oldest torch that Ascend's guide names.
    Stack(
        'torch-2.7',
        '3.10',
        ('ms-swift==4.6.0', 'mcore-bridge==1.6.5', 'megatron-core==0.16.1', 'torch==2.7.1'),
        '2026-12-30',
    ),
    Stack(
        'newest',
        '3.12',
        ('ms-swift==4.6.0', 'mcore-bridge==1.8.0', 'megatron-core==0.21.0', 'torch==2.16.0'),
        '2026-12-30',
    ),
    Stack('fresh-3.10', '3.10'),
    Stack('fresh-3.12', '3.12'),
]

# The patches of the three core fixes that every stack needs. Their regression tests run on each stack.
CORE_PATCHES = (
    'device-placement',
    'device-binding',
    'reference-placement',
    'placement-audit',
    'mindspeed-repatch',
    'dataset-once',
    'dataset-cache',
    'flash-attn-single-load',
    'flash-attn-live-operators',
    'attention-probe',
    'attention-errors',
    'varlen-check',
)
