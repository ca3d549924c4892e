"""Types for what upstream hands to the patches, and libraries that are imported when first used.

The protocols' public members are checked against the installed ms-swift, as a patch's `needs` are.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, TypeVar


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
PIPELINE = 'swift.pipelines.train.sft:SwiftSft'
_OTHER_FLAGS = """
    adapters add_version attention_backend bridge_backend cached_dataset cached_val_dataset ckpt_dir
    context_parallel_size cp_partition_mode dataset dataset_num_proc ddp_backend ddp_timeout eval_iters
    exp_avg_dtype exp_avg_sq_dtype external_plugins f_divergence_type global_batch_size lazy_tokenize
    load_from_cache_file lora_dropout loss_type main_params_dtype mcore_adapter mcore_model merge_lora model
    model_info model_suffix moe_expert_capacity_factor mtp_num_layers mtp_shared_weights new_special_tokens
    no_load_optim no_save_optim no_save_rng offload_model packing padding_free ref_model reference_free
    rpo_alpha save_safetensors save_steps save_total_limit seq_length skip_megatron_init strict task_type
    tensor_model_parallel_size truncation_strategy use_hf use_megatron_fsdp use_rslora val_dataset offload_optimizer
    calculate_per_token_loss fp16 save_strategy seed bf16 lr_decay_iters lr_warmup_fraction lr_warmup_iters max_length
    max_shard_size modules_to_save num_train_epochs optimizer optimizer_cpu_offload pipeline_model_parallel_size
    use_distributed_optimizer target_regex metric_for_best_model data_parallel_size expert_model_parallel_size
    expert_tensor_parallel_size virtual_pipeline_model_parallel_size microbatch_group_size_per_vp_stage tp_comm_overlap
    fp8_format fp4_format eval_steps
"""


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


INTERFACES = {
    'swift.megatron.arguments.rlhf_args:MegatronRLHFArguments': ' '.join([*Arguments.__annotations__, _OTHER_FLAGS]),
    'swift.megatron.trainers.utils:TrainerState': ' '.join(State.__annotations__),
    'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer': ' '.join(Trainer.__annotations__),
    'swift.megatron.pipelines.train.sft:MegatronSft': ' '.join(Pipeline.__annotations__),
}
