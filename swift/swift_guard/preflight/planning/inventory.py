"""What one rank of a built stage holds, counted from the trainer's own tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace

from swift_guard.checkpoints.space import share_of_a_checkpoint
from swift_guard.common import arithmetic
from swift_guard.speed.balance import padding
from swift_guard.upstream import Arguments, Config, Json, Model, Optimizer, Tensor, Trainer, torch

_FP32, _PATCHES_A_TOKEN = 4, 4


@dataclass(frozen=True)
class Layer:
    number: int  # from 1
    linear_attention: bool
    experts: bool


@dataclass
class Stage:
    chunks: list[list[Layer]]  # more than one under virtual pipelining
    parts: list[str]  # beside the layers
    mtp_layers: list[Layer]
    tower_elements: int  # kept for the backward pass, for each token of an image
    weights: int
    expert_weights: int  # of `weights`
    gradients: int
    optimizer: int
    host_optimizer: int
    reference: int
    checkpoint: float
    config: SimpleNamespace  # the plain values of Megatron's config, and of the resolved flags
    args: SimpleNamespace
    idle_flags: list[str]  # a warning for each
    arithmetic: arithmetic.Arithmetic


def _language_model(model: Model) -> Model:
    return getattr(model, 'language_model', model)


def layers_of(model: Model) -> list[Model]:
    layers = _language_model(model).decoder.layers
    return [layer for layer in layers if hasattr(layer, 'self_attention') and hasattr(layer, 'mlp')]


def _describe(layer: Model) -> Layer:
    linear = not hasattr(layer.self_attention, 'core_attention')
    return Layer(layer.layer_number, linear_attention=linear, experts=hasattr(layer.mlp, 'experts'))


def _kept_by_a_tower(visual: Model | None, recomputing: bool) -> int:
    """Recomputing can make even a frozen tower ask for the gradient of its input."""
    modules = list(visual.modules()) if visual is not None else []
    asked, kept = any(getattr(module, '_require_grads_hooks', None) for module in modules), [0]
    for blocks in (module for module in modules if isinstance(module, torch.nn.ModuleList)):
        linears = [each for each in blocks[:1].modules() if isinstance(each, torch.nn.Linear)]
        if linears and (asked or any(parameter.requires_grad for parameter in blocks.parameters())):
            width = linears[0].in_features
            whole = 2 * width + sum(each.in_features + each.out_features for each in linears)
            kept.append(len(blocks) * (width if recomputing else whole))
    return _PATCHES_A_TOKEN * max(kept)


def _bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _elements(param_groups: list[Json]) -> int:
    return sum(param.numel() for group in param_groups for param in group['params'])


def _optimizer_bytes(wrapper: Optimizer, args: Arguments) -> tuple[int, int]:
    """On the device and on the host. The moments do not exist before the first step."""
    if (inner := wrapper.optimizer) is None:
        return 0, 0
    unsharded = getattr(wrapper, 'fp32_from_float16_groups', ())
    copies = getattr(wrapper, 'shard_fp32_from_float16_groups', None) or unsharded
    masters = sum(map(_bytes, copies))
    moments = _FP32 if args.optimizer == 'sgd' else 2 * _FP32
    if hasattr(inner, 'cpu_param_groups'):
        on_device = [param for group in inner.gpu_param_groups for param in group['params']]
        masters += _bytes(param for param in on_device if param in inner.fp32_param_to_orig_param)
        # The host has its own copy of each weight and gradient.
        host = _elements(inner.cpu_param_groups) * (2 * _FP32 + moments)
        return masters + _elements(inner.gpu_param_groups) * moments, host
    if args.use_precision_aware_optimizer:
        moments = args.exp_avg_dtype.itemsize + args.exp_avg_sq_dtype.itemsize
        if not masters:
            as_remainder = args.torch_dtype == torch.bfloat16 and args.main_params_dtype == torch.float32
            masters = _elements(inner.param_groups) * (2 if as_remainder else args.main_params_dtype.itemsize)
    return masters + _elements(inner.param_groups) * moments, 0


def _plain(holder: Config) -> SimpleNamespace:
    kinds = (bool, int, float, str, type(None))
    values = {name: value for name, value in vars(holder).items() if isinstance(value, kinds)}
    return SimpleNamespace(**values, recompute=list(holder.recompute_modules or ()))


def take(trainer: Trainer, args: Arguments, idle_flags: list[str]) -> Stage:
    """`args` has the flags that the portable backend had to leave out."""
    models, optimizer = trainer.unwrapped_models, trainer.optimizer
    parameters = [parameter for model in models for parameter in model.parameters()]
    buffers = [each for model in trainer.wrapped_models for each in (*model.buffers, *model.expert_parallel_buffers)]
    states = [_optimizer_bytes(each, args) for each in getattr(optimizer, 'chained_optimizers', [optimizer])]
    last = _language_model(models[-1])
    mtp = last.mtp.layers if getattr(last, 'mtp_process', False) else []
    visual = getattr(models[0], 'visual', None)
    parts = {
        'vision': visual is not None,
        'embedding': models[0].pre_process,
        'MTP': bool(mtp),
        'head': last.post_process,
    }
    config = _plain(trainer.config)
    config.element_size = args.torch_dtype.itemsize
    flags = _plain(args)
    flags.unfused_attention = args.attention_backend.name in ('unfused', 'local')
    flags.padding_to = padding.of_a_micro_batch(args)
    return Stage(
        chunks=[[_describe(layer) for layer in layers_of(model)] for model in models],
        parts=[name for name, held in parts.items() if held],
        mtp_layers=[_describe(layer.transformer_layer) for layer in mtp],
        tower_elements=_kept_by_a_tower(visual, args.vit_gradient_checkpointing),
        weights=_bytes(parameters),
        expert_weights=_bytes(p for model in models for name, p in model.named_parameters() if '.experts.' in name),
        gradients=_bytes(buffer.grad_data for buffer in buffers),
        optimizer=sum(device for device, _ in states),
        host_optimizer=sum(host for _, host in states),
        reference=_bytes(p for model in getattr(trainer, 'ref_models', ()) for p in model.parameters()),
        checkpoint=share_of_a_checkpoint(args, models),
        config=config,
        args=flags,
        idle_flags=idle_flags,
        arithmetic=arithmetic.of(trainer.config),
    )
