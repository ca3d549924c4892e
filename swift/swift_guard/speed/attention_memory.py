"""Work out how much more memory a layer holds if its core attention is not recomputed.

With recomputation, a layer holds the queries, keys and values as they were given. Some of them are views, and a view
holds the entire output of the QKV projection. Without recomputation, a flash kernel holds compact queries, keys and
values, its output, and a few statistics of the softmax. That is often less:

    recomputed       queries  keys  [queries keys values]
    not recomputed   queries  keys  values  output  statistics

It is more if something else holds the projection's output anyway, such as a norm that saves a view of it. No flag shows
that, so `Trial` observes it once for each kind of layer.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from swift_guard.patching import user_code
from swift_guard.upstream import Model, Tensor, torch

# The softmax statistics that a kernel saves, in bytes per token and head.
_FLASH_ATTENTION_STATISTICS = 4  # the log-sum-exp, in fp32
_ASCEND_STATISTICS = 64  # npu_fusion_attention returns the maximum and the sum, each as 8 numbers in fp32

_TE_ATTENTION = 'megatron.core.extensions.transformer_engine'
_MINDSPEED_FLASH_ATTENTION = 'mindspeed.te.pytorch.attention.dot_product_attention.backend'
# Transformer Engine chooses a kernel at each call, among those that these variables do not turn off.
_OTHER_TE_KERNELS = ('NVTE_FUSED_ATTN', 'NVTE_UNFUSED_ATTN')

# With any of these options, a second forward pass may differ from the first, or the kernel holds other tensors.
_UNSUPPORTED_OPTIONS = (
    'attention_dropout',
    'fp8_dot_product_attention',
    'fp8_multi_head_attention',
    'fine_grained_activation_offloading',
)


def statistics_bytes(layer: Model) -> int | None:
    """Return the statistics that the layer's flash kernel saves, in bytes per token and head.

    Return None unless the layer is certain to run a flash kernel that this module describes.
    """
    config = layer.config
    if config.context_parallel_size > 1 or getattr(config, 'softmax_type', 'vanilla') != 'vanilla':
        return None
    if any(getattr(config, option, False) for option in _UNSUPPORTED_OPTIONS):
        return None

    core = layer.core_attention
    if type(getattr(core, 'core_attention', None)).__module__ == _MINDSPEED_FLASH_ATTENTION:
        statistics = _ASCEND_STATISTICS
    elif _runs_only_flash_attention(core):
        statistics = _FLASH_ATTENTION_STATISTICS
    else:
        return None

    if user_code.in_methods(core, ['forward']):
        return None
    return statistics


def _runs_only_flash_attention(core: Model) -> bool:
    """Return whether this is Transformer Engine's attention, and cannot fall back to another kernel."""
    # The portable kernels have no `flash_attention`. They leave the choice to torch, which may save all scores.
    if type(core).__module__ != _TE_ATTENTION or not hasattr(core, 'flash_attention'):
        return False
    return all(os.environ.get(variable) == '0' for variable in _OTHER_TE_KERNELS)


def token_count(query: Tensor) -> int:
    """Return the tokens of a packed or a padded batch. The last two axes are the heads and their size."""
    return query.shape[:-2].numel()


def kernel_bytes(query: Tensor, key: Tensor, statistics: int) -> int:
    """Return what a flash kernel holds for its backward pass, in bytes per token.

    The output is always counted, although in full training the output projection holds the same tensor anyway.
    """
    heads = query.shape[-2]
    # Values that are narrower than the keys are padded to their size.
    head_bytes = query.shape[-1] * query.element_size()
    queries_and_output = 2 * heads * head_bytes
    keys_and_values = 2 * key.shape[-2] * head_bytes
    return queries_and_output + keys_and_values + heads * statistics


def kind_of(layer: Model, inputs: Sequence[Tensor]) -> tuple[object, ...]:
    """Return a key that is equal for layers in which the same operations produce and hold the inputs."""
    modules = tuple(type(module) for module in layer.children())
    layouts = tuple((tensor.shape[-2:], tensor.ndim, tensor.stride(-2), tensor.requires_grad) for tensor in inputs)
    return type(layer), modules, layouts


class Trial:
    """One recomputed call that gets copies of its inputs, to see which of the originals are then freed."""

    def __init__(self, finding: 'Finding', inputs: Sequence[Tensor]) -> None:
        self._finding = finding
        self._tokens = token_count(inputs[0])
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in inputs}
        self._storages = [(weakref.ref(storage), storage.nbytes()) for storage in storages.values()]
        finding.trial = weakref.ref(self)

    def conclude(self, output_gradient: Tensor) -> None:
        """Note what has been freed. The backward pass calls this while the earlier operations still hold theirs."""
        freed = sum(size for storage, size in self._storages if storage() is None)
        self._finding.recomputation_bytes = freed // self._tokens


@dataclass
class Finding:
    """What is known about one kind of layer."""

    recomputation_bytes: int | None = None  # per token: the memory that only the recomputation holds
    # The trial's graph owns the trial. If that graph is dropped without a backward pass, another trial can begin.
    trial: 'weakref.ref[Trial] | None' = None

    def awaits_trial(self) -> bool:
        return self.trial is not None and self.trial() is not None


@dataclass
class SpareMemory:
    """The extra memory that layers hold until their backward pass, because they are not recomputed."""

    _held: 'weakref.WeakSet[Reservation]' = field(default_factory=weakref.WeakSet)

    def reserve(self, size: int, limit: int) -> 'Reservation | None':
        """Reserve `size` bytes, or return None if the total would exceed `limit`."""
        if size + sum(reservation.size for reservation in self._held) > limit:
            return None
        reservation = Reservation(size)
        self._held.add(reservation)
        return reservation


@dataclass(eq=False)
class Reservation:
    """The extra bytes of one call. They are free again after its backward pass, or when its graph is dropped."""

    size: int

    def release(self, output_gradient: Tensor) -> None:
        self.size = 0


def compact_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
