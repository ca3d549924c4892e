"""What the patches remember about a run, and share with each other.

A trainer holds its `RunState` in one attribute. Notes on a tensor are kept beside the tensor, not on it, so that a
plugin can save or send a batch without carrying our objects along.
"""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from swift_guard.upstream import Dataset, Model, Tensor

if TYPE_CHECKING:
    from swift_guard.checkpoints.merged_copies import BestCopies
    from swift_guard.checkpoints.replacements import Replacements
    from swift_guard.checkpoints.save_coordinator import SaveCoordinator
    from swift_guard.common import prefixes
    from swift_guard.speed.balance.run import BalancedRun
    from swift_guard.speed.keep_activations.keeper import Keeper
    from swift_guard.speed.lean_head.deferred_logits import SupervisedCount
    from swift_guard.speed.reference.stored_reference import KeyedCollator
    from swift_guard.speed.share_prefix.layout import Selector
    from swift_guard.supervision.non_finite import Trail
    from swift_guard.telemetry.exchange import StepTimeExchange
    from swift_guard.telemetry.meter import Meter
    from swift_guard.telemetry.replica_counts import ReplicaCounts
    from swift_guard.training.reference import Reference

_ATTRIBUTE = '_swift_guard_run_state'


@dataclass
class RunState:
    """The state of one run. The comment on each group of fields names the patches that write them."""

    # throughput and slow-ranks
    meter: 'Meter | None' = None
    replica_counts: 'ReplicaCounts | None' = None
    step_time_exchange: 'StepTimeExchange | None' = None
    # balance
    balance: 'BalancedRun | None' = None
    why_not_balanced: str | None = None
    # share-prefix, which decides for all ranks alike, just before upstream creates the data iterators
    sharing_is_decided: bool = False
    shares_prefixes: bool = False
    # keep-activations: None if nothing is kept. During a step, this field is also set on each transformer block
    keeper: 'Keeper | None' = None
    # reference-model, reference-check, reference-eval-mode, precompute-reference and loss-type
    reference: 'Reference | None' = None
    reference_should_equal_policy: bool = False
    mode_dependent_modules: list[Model] | None = None
    reference_logps: dict[Any, Any] | None = None  # by the key of a pair. None unless the reference is precomputed
    keyed_collator: 'KeyedCollator | None' = None
    counts_response_lengths: bool = False
    response_lengths: Tensor | None = None  # of the current micro-batch
    # whole-evaluation: this rank's samples of a validation stream, and the number of samples on all ranks
    streamed_validation: tuple[dict[int, bytes], int] | None = None
    # nan-origin: the current step's forward passes
    trail: 'Trail | None' = None
    # skip-non-finite
    skipped_steps: list[int] | None = None  # over all launches of the job. None until training is ready
    train_dataset: Dataset = None
    biased_routers: list[Model] = field(default_factory=list)
    # fp16-overflow
    overflows_in_a_row: int = 0
    # tracker-run: a continued W&B run already holds the steps before this one
    first_step_for_wandb: int = 0
    # fewer-merges: None unless this job leaves out merged copies
    best_copies: 'BestCopies | None' = None
    # gc-freeze
    gc_frozen: bool = False
    # auto-resume. This field is set on a dataset, because a spawned data loader worker gets a copy of the dataset
    resumes_automatically: bool = False
    # resume-replacements. This field is set on the training dataset too
    replacements: 'Replacements | None' = None
    # background-saves: None outside `train`, and without --async_save
    save_coordinator: 'SaveCoordinator | None' = None
    # weight-names, on a bridge: the values of `peft_format` for which a save has been compared with transformers
    compared_formats: set[bool] = field(default_factory=set)


@dataclass
class TensorNotes:
    """What the patches know about one tensor. Each comment names the kind of tensor, and the note's patch."""

    loss_weights: Tensor | None = None  # on labels, by balance
    supervised: 'SupervisedCount | None' = None  # on labels, by lean-head
    plugin_in_the_loss: str | None = None  # on labels, by lean-head
    drawn_from: tuple[str, list[int]] | None = None  # on labels, by watchdog or nan-origin: a description, and the rows
    host_copy: Tensor | None = None  # on sequence boundaries, by varlen-check
    selector: 'Selector | None' = None  # on sequence boundaries and on labels, by share-prefix
    host_backed: Tensor | None = None  # on sequence boundaries, by boundary-syncs
    shared_prefixes: 'prefixes.TokenMap | None' = None  # on the boundaries of the distinct tokens, by share-prefix
    is_replicated_expert: bool = False  # on a parameter, by expert-gradients


def of(holder: object) -> RunState:
    """Return the state of a trainer or dataset, which is created on first use."""
    attributes = vars(holder)
    if _ATTRIBUTE not in attributes:
        attributes[_ATTRIBUTE] = RunState()
    return attributes[_ATTRIBUTE]


def peek(holder: object) -> RunState:
    """Return the holder's `RunState`, or an empty one. Attach nothing, as the holder may not be a Megatron job's."""
    return vars(holder).get(_ATTRIBUTE) or RunState()


@functools.cache
def _notes_by_tensor() -> Any:
    """Return the table of all notes. The table is created on first use, because it needs torch."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def note_on(tensor: Tensor) -> TensorNotes:
    """Return the notes on a tensor, for writing. They last as long as the tensor."""
    return _notes_by_tensor().setdefault(tensor, TensorNotes())


def notes_of(tensor: object) -> TensorNotes:
    """Return the notes on a tensor, for reading. Anything else, such as None, has empty notes."""
    if tensor in _notes_by_tensor():
        return _notes_by_tensor()[tensor]
    return TensorNotes()


def on_the_host(boundaries: Tensor) -> Tensor:
    """Return the host copy of sequence boundaries, for reading without a device sync. Without one, return them."""
    host_copy = notes_of(boundaries).host_copy
    if host_copy is None:
        return boundaries
    return host_copy
