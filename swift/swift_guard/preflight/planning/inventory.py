"""Count what one rank of a built pipeline stage holds, from the trainer's own tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.checkpoints import patch_fewer_merges
from swift_guard.checkpoints.space import (
    checkpoint_bytes_of_this_rank,
    merged_bytes_of_this_rank,
    safetensors_bytes_of_this_rank,
)
from swift_guard.common import arithmetic, merging
from swift_guard.preflight.planning import obstacles
from swift_guard.speed.balance import padding
from swift_guard.upstream import Arguments, Config, Json, Model, Optimizer, Tensor, Trainer, torch

FP32_BYTES = 4
_REMAINDER_BYTES = 2  # the part of an fp32 number that its bf16 copy lacks
_PATCHES_PER_IMAGE_TOKEN = 4  # a vision tower is assumed to merge 2 x 2 patches into one token


@dataclass(frozen=True)
class Layer:
    """The properties of a transformer layer that decide its activation memory."""

    number: int  # counted from 1, over the entire model
    has_linear_attention: bool
    has_experts: bool


@dataclass
class Stage:
    """What one rank of a pipeline stage holds. A Stage has no tensors, so a fork can send it to its parent."""

    chunks: list[list[Layer]]  # the layers of each model chunk. Virtual pipeline stages give a rank several chunks
    other_parts: list[str]  # which of `vision`, `embedding`, `MTP` and `head` the stage has
    mtp_layers: list[Layer]
    tower_elements: int  # the activations that the vision tower saves for the backward pass, per image token
    weight_bytes: int
    expert_weight_bytes: int  # included in `weight_bytes`
    gradient_bytes: int
    optimizer_bytes: int  # on the device
    host_optimizer_bytes: int  # offloaded to the host
    reference_bytes: int  # the weights of the reference model
    checkpoint_bytes: float  # this rank's share of a checkpoint
    safetensors_bytes: float  # included in `checkpoint_bytes`
    config: SimpleNamespace  # the numbers, switches and strings of Megatron's config
    args: SimpleNamespace  # the same for the flags, after ms-swift has resolved their defaults
    flag_warnings: list[str]  # one for each flag or config key that does not have its stated effect in this job
    arithmetic: arithmetic.ModelFlops  # the model's operation counts, for the speed estimates
    speed_obstacles: dict[str, str]  # why a speed option cannot act on this stage, by the name of its variable
    optional_checkpoint_bytes: float = 0  # the part of `checkpoint_bytes` that only the last and the best one have
    fixes: Json | None = None  # the wrong results that the job is spared, and those that it is not, if asked for

    @property
    def layers(self) -> list[Layer]:
        """The layers of all chunks."""
        layers = []
        for chunk in self.chunks:
            layers += chunk
        return layers

    def can_use(self, option: settings.Setting[Any]) -> bool:
        """Return whether this speed option acts on the stage if it is turned on."""
        return option.name not in self.speed_obstacles


def count_stage(trainer: Trainer, args: Arguments, flag_warnings: list[str]) -> Stage:
    """Return the `Stage` of this trainer: its layers, and the bytes of its weights, gradients and optimizer state.

    Unlike `trainer.args`, `args` includes the flags that need native kernels.
    """
    models = trainer.unwrapped_models
    weight_bytes = 0
    expert_weight_bytes = 0
    for model in models:
        for name, parameter in model.named_parameters():
            weight_bytes += parameter.nbytes
            if '.experts.' in name:
                expert_weight_bytes += parameter.nbytes

    gradient_bytes = 0
    for model in trainer.wrapped_models:
        buffers = [*model.buffers, *model.expert_parallel_buffers]
        gradient_bytes += _total_bytes(buffer.grad_data for buffer in buffers)

    optimizers = getattr(trainer.optimizer, 'chained_optimizers', [trainer.optimizer])
    optimizer_sizes = [_optimizer_bytes(optimizer, args) for optimizer in optimizers]

    last_chunk = _language_model(models[-1])
    mtp_layers = last_chunk.mtp.layers if getattr(last_chunk, 'mtp_process', False) else []
    vision_tower = getattr(models[0], 'visual', None)
    has_part = {
        'vision': vision_tower is not None,
        'embedding': models[0].pre_process,
        'MTP': bool(mtp_layers),
        'head': last_chunk.post_process,
    }

    plain_config = _plain_values(trainer.config)
    plain_config.element_size = args.torch_dtype.itemsize  # bytes per activation
    plain_args = _plain_values(args)
    plain_args.unfused_attention = args.attention_backend.name in ('unfused', 'local')
    plain_args.padding_to = padding.micro_batch_multiple(args)
    speed_obstacles = obstacles.find(trainer, args)
    plain_args.shares_prefixes = settings.SHARE_PREFIX.get() and settings.SHARE_PREFIX.name not in speed_obstacles
    optional_checkpoint_bytes = 0.0
    if patch_fewer_merges.PATCH.is_on() and merging.obstacle_in_flags(args) is None:
        optional_checkpoint_bytes = merged_bytes_of_this_rank(args, models)

    return Stage(
        chunks=[_describe_layers(transformer_layers(model)) for model in models],
        other_parts=[name for name, present in has_part.items() if present],
        mtp_layers=_describe_layers(layer.transformer_layer for layer in mtp_layers),
        tower_elements=_tower_elements(vision_tower, args.vit_gradient_checkpointing),
        weight_bytes=weight_bytes,
        expert_weight_bytes=expert_weight_bytes,
        gradient_bytes=gradient_bytes,
        optimizer_bytes=sum(size.device for size in optimizer_sizes),
        host_optimizer_bytes=sum(size.host for size in optimizer_sizes),
        reference_bytes=sum(_total_bytes(model.parameters()) for model in getattr(trainer, 'ref_models', ())),
        checkpoint_bytes=checkpoint_bytes_of_this_rank(args, models),
        safetensors_bytes=safetensors_bytes_of_this_rank(args, models),
        config=plain_config,
        args=plain_args,
        flag_warnings=flag_warnings,
        arithmetic=arithmetic.of(trainer.config),
        speed_obstacles=speed_obstacles,
        optional_checkpoint_bytes=optional_checkpoint_bytes,
    )


def transformer_layers(model: Model) -> list[Model]:
    """Return the decoder layers of one model chunk that have both attention and an MLP."""
    layers = _language_model(model).decoder.layers
    return [layer for layer in layers if hasattr(layer, 'self_attention') and hasattr(layer, 'mlp')]


def _language_model(model: Model) -> Model:
    return getattr(model, 'language_model', model)


def _describe_layers(layers: Iterable[Model]) -> list[Layer]:
    """Return the `Layer` of each of these modules."""
    return [
        Layer(
            number=layer.layer_number,
            has_linear_attention=not hasattr(layer.self_attention, 'core_attention'),
            has_experts=hasattr(layer.mlp, 'experts'),
        )
        for layer in layers
    ]


def _tower_elements(tower: Model | None, recomputing: bool) -> int:
    """Return the activations that a vision tower saves for the backward pass, in elements per image token.

    The tower's blocks are taken to be the ModuleList that saves the most.
    """
    if tower is None:
        return 0
    modules = list(tower.modules())
    # With gradient checkpointing, even a frozen tower can have a hook that makes its input require a gradient.
    input_requires_grad = any(getattr(module, '_require_grads_hooks', None) for module in modules)

    elements_per_patch = 0
    for blocks in modules:
        if not isinstance(blocks, torch.nn.ModuleList):
            continue
        linears = [module for module in blocks[:1].modules() if isinstance(module, torch.nn.Linear)]
        has_backward_pass = input_requires_grad or any(parameter.requires_grad for parameter in blocks.parameters())
        if not linears or not has_backward_pass:
            continue

        width = linears[0].in_features
        if recomputing:
            elements_per_block = width  # only the block's input
        else:
            # The inputs of the two norms, and the input and the output of each linear layer.
            elements_per_block = 2 * width + sum(linear.in_features + linear.out_features for linear in linears)
        elements_per_patch = max(elements_per_patch, len(blocks) * elements_per_block)
    return _PATCHES_PER_IMAGE_TOKEN * elements_per_patch


def _total_bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _parameter_count(param_groups: list[Json]) -> int:
    """Return the number of elements in all parameters of these optimizer groups."""
    count = 0
    for group in param_groups:
        count += sum(parameter.numel() for parameter in group['params'])
    return count


class _OptimizerBytes(NamedTuple):
    device: int
    host: int


def _optimizer_bytes(megatron_optimizer: Optimizer, args: Arguments) -> _OptimizerBytes:
    """Return the size of an optimizer's master weights and moments.

    The moments do not exist before the first step, so their size is worked out from the number of parameters.
    """
    optimizer = megatron_optimizer.optimizer
    if optimizer is None:
        return _OptimizerBytes(device=0, host=0)

    # The distributed optimizer has shards of the fp32 master weights. The plain optimizer has complete copies.
    master_groups = getattr(megatron_optimizer, 'shard_fp32_from_float16_groups', None)
    if not master_groups:
        master_groups = getattr(megatron_optimizer, 'fp32_from_float16_groups', ())
    master_bytes = sum(_total_bytes(group) for group in master_groups)
    moment_bytes_per_parameter = FP32_BYTES if args.optimizer == 'sgd' else 2 * FP32_BYTES

    if hasattr(optimizer, 'cpu_param_groups'):  # the offloading optimizer
        for group in optimizer.gpu_param_groups:
            master_bytes += _total_bytes(p for p in group['params'] if p in optimizer.fp32_param_to_orig_param)
        # The host has its own fp32 copy of each offloaded weight and of its gradient.
        host_bytes_per_parameter = 2 * FP32_BYTES + moment_bytes_per_parameter
        return _OptimizerBytes(
            device=master_bytes + _parameter_count(optimizer.gpu_param_groups) * moment_bytes_per_parameter,
            host=_parameter_count(optimizer.cpu_param_groups) * host_bytes_per_parameter,
        )

    parameter_count = _parameter_count(optimizer.param_groups)
    if args.use_precision_aware_optimizer:
        moment_bytes_per_parameter = args.exp_avg_dtype.itemsize + args.exp_avg_sq_dtype.itemsize
        if not master_bytes:  # this optimizer also creates its master weights in the first step
            stores_remainders = args.torch_dtype == torch.bfloat16 and args.main_params_dtype == torch.float32
            master_bytes_per_parameter = _REMAINDER_BYTES if stores_remainders else args.main_params_dtype.itemsize
            master_bytes = parameter_count * master_bytes_per_parameter
    return _OptimizerBytes(device=master_bytes + parameter_count * moment_bytes_per_parameter, host=0)


def _plain_values(source: Config) -> SimpleNamespace:
    """Copy the attributes of a config or an arguments object that can be pickled without Megatron."""
    plain_types = (bool, int, float, str, type(None))
    values = {name: value for name, value in vars(source).items() if isinstance(value, plain_types)}
    return SimpleNamespace(**values, recomputed_modules=list(source.recompute_modules or ()))
