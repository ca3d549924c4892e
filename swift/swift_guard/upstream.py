"""Types for what upstream hands to the patches, and libraries that are imported when first used.

A patch applies only where the installed ms-swift has the members of these protocols that the patch reads.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar


class _Lazy:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> object:
        module, inner = sys.modules.get(self.__name) or import_module(self.__name), f'{self.__name}.{attribute}'
        # Upstream's packages replace themselves, and so forget the submodules that they had imported by then.
        return getattr(module, attribute, sys.modules[inner]) if inner in sys.modules else getattr(module, attribute)


if TYPE_CHECKING:  # mypy reads torch's. The others have no annotations, and are here for the reader
    import datasets
    import mcore_bridge
    import megatron.core as mcore
    import numpy as np
    import pyarrow as pa
    import swift
    import torch
    import torch.distributed as dist
    from datasets import Dataset, Features
    from filelock import BaseFileLock
    from megatron.core import mpu
    from megatron.core.models.gpt import GPTModel as Model
    from megatron.core.optimizer import MegatronOptimizer as Optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig as Config
    from numpy import ndarray as Array
    from pyarrow import Table
    from swift.template import Template
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Parameter
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Dataset = Features = Model = Optimizer = PackedSeqParams = Config = Table = Template = Tokenizer = object
    Array = BaseFileLock = Tensor = Parameter = ProcessGroup = object
    np, pa, torch, dist = map(_Lazy, ('numpy', 'pyarrow', 'torch', 'torch.distributed'))
    swift, mcore_bridge, mcore, datasets = map(_Lazy, ('swift', 'mcore_bridge', 'megatron.core', 'datasets'))
    mpu = _Lazy('megatron.core.parallel_state')

T = TypeVar('T')
Original = Callable[..., T]
Flags = Mapping[str, Any]
Json = dict[str, Any]
Row = Json
Batch = Json
Tensors = dict[str, Tensor]

TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'
# The first that exists runs when the models are ready, and before the first step. ms-swift 4.3 split up `train`.
TRAINING_STARTS = (f'{TRAINER}.setup_model_training', f'{TRAINER}.train')
# The function that loads a distillation teacher, in ms-swift from 4.4 on and before that.
TEACHER_LOADERS = (
    'swift.megatron.trainers.rollout_mixin:MegatronRolloutMixin._load_teacher_model',
    'swift.megatron.trainers.gkd_trainer:MegatronGKDTrainer.prepare_model',
)
PIPELINE = 'swift.pipelines.train.sft:SwiftSft'
ARGUMENTS = 'swift.megatron.arguments.rlhf_args:MegatronRLHFArguments'  # the class that has every flag

IGNORE_INDEX = -100  # the label of a token that does not count towards the loss
ROLLOUT_METHODS = ('grpo', 'gkd')  # the values of --rlhf_type that generate their own responses while they train


class LaterFlag(NamedTuple):
    added_in: str  # from this release of ms-swift on, the flag must exist
    earlier_behaviour: object  # the value that describes what the releases before it do


LATER_FLAGS = {
    'mtp_shared_weights': LaterFlag('4.1.3', False),
    'fp4_format': LaterFlag('4.2.3', None),
    'skip_megatron_init': LaterFlag('4.3.2', False),
    'cp_partition_mode': LaterFlag('4.4.2', 'zigzag'),
    'bridge_backend': LaterFlag('4.5.2', 'mcore-bridge'),
    'use_megatron_fsdp': LaterFlag('4.5.2', False),
}


def later_flag(args: object, name: str) -> Any:
    """Read one of `LATER_FLAGS`, also on a release of ms-swift that does not have it yet."""
    return getattr(args, name, LATER_FLAGS[name].earlier_behaviour)


class Arguments(Protocol):
    output_dir: str
    rlhf_type: str | None
    tuner_type: str
    finetune: bool
    streaming: bool
    train_iters: int
    num_microbatches: int
    micro_batch_size: int

    def __getattr__(self, other_flag: str) -> Any: ...

    def __setattr__(self, other_flag: str, value: object) -> None: ...


class State(Protocol):
    iteration: int
    consumed_train_samples: int
    last_model_checkpoint: str | None
    best_model_checkpoint: str | None
    best_global_step: int | None
    best_metric: float | None


class Trainer(Protocol):
    args: Arguments
    state: State
    config: Config
    template: Template
    optimizer: Optimizer
    opt_param_scheduler: Optimizer
    unwrapped_models: list[Model]
    wrapped_models: list[Model]
    ref_models: list[Model]
    dummy_dpo_trainer: Any
    forward_step: Original[tuple[Tensor, Original[object]]]
    get_batch: Original[Batch]
    get_logps: Original[Tensor]
    loss_func: Original[object]
    null_ref_context: Original[AbstractContextManager[list[Model]]]
    call_event: Original[None]
    save_checkpoint: Original[None]
    finalize_training: Original[None]

    def __getattr__(self, private: str) -> Any: ...  # which the patch that uses it declares

    def __setattr__(self, private: str, value: object) -> None: ...


class Pipeline(Protocol):
    args: Arguments
    template: Template

    def __getattr__(self, private: str) -> Any: ...


def as_built(parameter: Parameter) -> Parameter:
    """Return the parameter with its true dtype, shape and attributes. Megatron-FSDP puts an fp32 copy in its place."""
    return getattr(parameter, 'orig_param', parameter)
