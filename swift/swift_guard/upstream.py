"""Names and types for upstream's objects, and libraries that are imported only when first used.

"Upstream" means ms-swift, mcore-bridge and megatron-core. Every patch file is loaded before torch and upstream are, so
patches take `torch`, `mcore` and the like from here.

The protocols at the end list the members of upstream's objects that patches may read. A patch applies only where the
installed ms-swift has the members that the patch reads.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar


class _Lazy:
    """A module that is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> object:
        module = sys.modules.get(self.__name) or import_module(self.__name)
        # Some of upstream's packages replace themselves in sys.modules, and so lose the submodules imported until then.
        submodule = f'{self.__name}.{attribute}'
        if submodule in sys.modules:
            return getattr(module, attribute, sys.modules[submodule])
        return getattr(module, attribute)


# mypy checks our use of torch and numpy. The other libraries have no annotations, so their types only help the reader.
if TYPE_CHECKING:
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
    np = _Lazy('numpy')
    pa = _Lazy('pyarrow')
    torch = _Lazy('torch')
    dist = _Lazy('torch.distributed')
    datasets = _Lazy('datasets')
    swift = _Lazy('swift')
    mcore_bridge = _Lazy('mcore_bridge')
    mcore = _Lazy('megatron.core')
    mpu = _Lazy('megatron.core.parallel_state')

T = TypeVar('T')
Original = Callable[..., T]  # the function that a wrapper wraps, by its return type
Flags = Mapping[str, Any]  # a job's flags by name, as in args.json
Json = dict[str, Any]
Row = Json  # one row of a dataset
Batch = Json  # one micro-batch, as the collator returns it
Tensors = dict[str, Tensor]

# Upstream's classes and functions that many patches name, as `module:Class.function`.
TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'
# The function that runs when the models are ready, before the first step: from ms-swift 4.3 on, and before that.
TRAINING_STARTS = (f'{TRAINER}.setup_model_training', f'{TRAINER}.train')
# The function that loads a distillation teacher, in ms-swift from 4.4 on and before that.
TEACHER_LOADERS = (
    'swift.megatron.trainers.rollout_mixin:MegatronRolloutMixin._load_teacher_model',
    'swift.megatron.trainers.gkd_trainer:MegatronGKDTrainer.prepare_model',
)
PIPELINE = 'swift.pipelines.train.sft:SwiftSft'
BRIDGE = 'mcore_bridge.bridge.gpt_bridge:GPTBridge'  # converts weights between transformers and Megatron
ARGUMENTS = 'swift.megatron.arguments.rlhf_args:MegatronRLHFArguments'  # the class that has every flag

IGNORE_INDEX = -100  # the label of a token that does not count towards the loss
PEFT_PREFIX = 'base_model.model.'  # every name in a PEFT adapter starts with this
# The keys under which a multimodal config holds the config of its language model, outermost first.
NESTED_CONFIGS = ('thinker_config', 'llm_config', 'text_config')
ROLLOUT_METHODS = ('grpo', 'gkd')  # the values of --rlhf_type that generate their own responses while they train


class LaterFlag(NamedTuple):
    """A flag that the older supported releases of ms-swift do not have."""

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
    """A job's parsed flags: upstream's `MegatronSftArguments` or `MegatronRLHFArguments`."""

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
    """The progress of training: upstream's `TrainerState`."""

    iteration: int
    consumed_train_samples: int
    last_model_checkpoint: str | None
    best_model_checkpoint: str | None
    best_global_step: int | None
    best_metric: float | None


class Trainer(Protocol):
    """Upstream's `BaseMegatronTrainer`, or one of its subclasses."""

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

    # A patch that uses a private member declares it in `needs`.
    def __getattr__(self, private: str) -> Any: ...

    def __setattr__(self, private: str, value: object) -> None: ...


class Pipeline(Protocol):
    """The object that runs one command, such as upstream's `MegatronSft`."""

    args: Arguments
    template: Template

    def __getattr__(self, private: str) -> Any: ...


def as_built(parameter: Parameter) -> Parameter:
    """Return the model's original parameter if Megatron-FSDP has replaced it with an fp32 copy, else `parameter`.

    Only the original has the true dtype, shape and attributes.
    """
    return getattr(parameter, 'orig_param', parameter)
