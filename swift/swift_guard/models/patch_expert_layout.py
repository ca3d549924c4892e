"""expert-layout: read the layout of fused experts from their shapes.

Upstream: `GPTBridge._get_need_transpose` decides from the model's type whether a checkpoint stores fused experts as
[expert, in, out] or as [expert, out, in]. For Qwen3-VL-MoE it assumes the first, which the published checkpoints have.

Problem: transformers 5 saves Qwen3-VL-MoE as [expert, out, in]. The bridge reshapes whatever it reads, so it scrambles
those experts without an error. transformers 5 itself transposes a tensor only if its shape is not the expected one. So
if an expert's matrix is square, transformers misreads what the bridge has saved.

Fix: take the layout from the shapes. `gate_up_proj` and `down_proj` cannot both be square, so the other one decides for
a square one. If one of them is square, save the layout that transformers 5 does not need to transpose.
"""

import re
from typing import Any, NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.models.evidence import jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.patching.wrong_results import Possibly
from swift_guard.upstream import BRIDGE, Config, Model, Original, Tensors, mcore_bridge

PATCH = Patch(
    group='results',
    fault='A Qwen3-VL-MoE that transformers 5 has saved is loaded with scrambled experts. If its experts have a square '
    'matrix, transformers 5 also misreads the model that Megatron saves.',
    retire_when='mcore-bridge reads the layout of fused experts from the checkpoint.',
    changes_numbers='Fused experts are loaded in the layout that the checkpoint has. A Qwen3-VL-MoE with square expert '
    'matrices is saved in the layout of transformers 5.',
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_set_mlp_state _get_need_transpose'},
    needs={BRIDGE: 'config model_type _is_saving _get_need_transpose', 'mcore_bridge.utils.safetensors': 'LazyTensor'},
)

_PUBLISHED_NAME = re.compile(r'Qwen3-VL-\d+B-A\d+B-(Instruct|Thinking)(-FP8)?/?$')

LazyTensors = dict[str, Any]  # the bridge's `LazyTensor` objects, by name


@PATCH.wraps(f'{BRIDGE}._set_mlp_state')
def load_either_layout(
    original: Original[Tensors],
    self: Any,
    mg_mlp: Model | None,
    hf_state_dict: LazyTensors,
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> Tensors:
    """Before fused experts are loaded, transpose those that are not in the layout that the bridge assumes."""
    if to_mcore and f'{hf_prefix}gate_up_proj' in hf_state_dict and f'{hf_prefix}down_proj' in hf_state_dict:
        hf_state_dict = _in_the_assumed_layout(self, hf_state_dict, hf_prefix)
    return original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)


@PATCH.wraps(f'{BRIDGE}._get_need_transpose')
def save_square_experts_untransposed(original: Original[bool], self: Any) -> bool:
    if not original(self):
        return False
    if not self._is_saving or not _transformers_misreads_transposed(self):
        return True
    if is_rank_zero():
        warn_once(
            "This model's experts have a square matrix, so they are saved as [expert, out, in], the only layout that "
            'transformers 5 reads correctly. Unpatched ms-swift and transformers 4 expect [expert, in, out]. Load the '
            'saved model with transformers 5 or with swift-guard.'
        )
    return False


def _out_and_in(config: Config) -> dict[str, tuple[int, int]]:
    """Return the number of outputs and inputs of an expert's two matrices."""
    return {
        'gate_up_proj': (2 * config.moe_ffn_hidden_size, config.hidden_size),
        'down_proj': (config.hidden_size, config.moe_ffn_hidden_size),
    }


def _in_the_assumed_layout(bridge: Any, saved: LazyTensors, prefix: str) -> LazyTensors:
    """Return the saved tensors, with the fused experts under `prefix` in the layout that the bridge assumes."""
    is_transposed = {}
    for projection, (outputs, inputs) in _out_and_in(bridge.config).items():
        shape = tuple(saved[prefix + projection].load().shape[1:])  # The file is memory-mapped, so this copies nothing.
        if shape not in ((outputs, inputs), (inputs, outputs)):  # A quantised format may pack its values.
            return saved
        if outputs != inputs:
            is_transposed[projection] = shape == (inputs, outputs)

    # A square matrix has the layout of the other matrix.
    layout_of_square = next(iter(is_transposed.values()))
    if layout_of_square and is_rank_zero() and _transformers_misreads_transposed(bridge):
        warn_once(
            'The checkpoint stores its experts as [expert, in, out], and one of their matrices is square. Megatron '
            'transposes that matrix, but transformers 5 does not, so it computes another loss. To get a checkpoint '
            'that transformers 5 reads correctly, run `megatron export --to_hf true` with swift-guard.'
        )

    corrected = dict(saved)
    for projection in ('gate_up_proj', 'down_proj'):
        if is_transposed.get(projection, layout_of_square) == bridge._get_need_transpose():
            continue
        for name in (prefix + projection, f'{prefix}{projection}_scale_inv'):
            if name in saved:
                corrected[name] = mcore_bridge.utils.safetensors.LazyTensor(saved[name].load().transpose(1, 2))
    return corrected


def _transformers_misreads_transposed(bridge: Any) -> bool:
    """Return whether the experts have a square matrix, and the installed transformers tells the layouts by shape."""
    if all(outputs != inputs for outputs, inputs in _out_and_in(bridge.config).values()):
        return False
    try:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    except ImportError:  # transformers 4 has only the published layout.
        return False

    for conversion in get_checkpoint_conversion_mapping(bridge.model_type) or []:
        if any(getattr(operation, 'check_dims', False) for operation in getattr(conversion, 'operations', [])):
            return True
    return False


class _Layout(NamedTuple):
    is_published: bool  # whether the experts are stored as [expert, in, out]
    shapes: str  # for a message


def _layout_in(folder: SavedFolder) -> _Layout | None:
    """Return the layout of a model's fused experts, or None if it has none in either layout."""
    gate_up_name = min((name for name in folder.tensor_names if name.endswith('.experts.gate_up_proj')), default=None)
    if gate_up_name is None:
        return None
    gate_up = folder.tensors[gate_up_name].shape
    down = folder.tensors[gate_up_name.replace('gate_up_proj', 'down_proj')].shape
    shapes = f'gate_up_proj {list(gate_up)} and down_proj {list(down)}'

    # With hidden size H and expert size F, the published shapes are [H, 2F] and [F, H]. The others are their reverse.
    if gate_up[1:] == (down[2], 2 * down[1]):
        return _Layout(True, shapes)
    if gate_up[1:] == (2 * down[2], down[1]):
        return _Layout(False, shapes)
    return None


def _seems_published(job: JobFacts) -> bool:
    """Return whether a base model whose weights cannot be read is a published one, by its config or else its name."""
    if job.model.base:
        return str(job.model.base.config.get('transformers_version', '4.')).startswith('4.')
    return _PUBLISHED_NAME.search(str(job['model'])) is not None


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A Qwen3-VL-MoE that transformers 5 had saved, for example with `swift sft` or `swift export`',
        consequence='Training starts from scrambled experts.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='If the job was an export, export again.',
        corrects="the loading of this job's experts",
    )
)
def experts_loaded_scrambled(job: JobFacts) -> jobs.Answer:
    if not jobs.has_model(job, 'qwen3_vl_moe'):
        return None
    base = jobs.base_weights(job)
    if base is None:
        if job['mcore_model'] or _seems_published(job):
            return None
        return Possibly("The base model's weights are not on this machine. This applies if transformers 5 saved them.")

    layout = _layout_in(base)
    if layout is None or layout.is_published:
        return None
    evidence = f'The base model stores its experts as [expert, out, in]: {layout.shapes}.'
    return jobs.after_loading(job, PATCH.name, evidence)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A Qwen3-VL-MoE whose `hidden_size` is once or twice its `moe_intermediate_size`',
        consequence='transformers 5 reads one matrix of each saved expert transposed.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Run `megatron export --model FOLDER --to_hf true` with transformers 5. transformers 4 reads the '
        'old save correctly.',
        corrects="the layout of the experts in this job's saves",
    )
)
def square_experts_saved_transposed(job: JobFacts) -> str | None:
    if not jobs.has_model(job, 'qwen3_vl_moe') or not jobs.saves_model(job):
        return None
    hidden_size = job.model.value('hidden_size')
    expert_size = job.model.value('moe_intermediate_size')
    if not expert_size or hidden_size not in (expert_size, 2 * expert_size):
        return None

    if job.outputs.model and not job.had_on(PATCH.name):
        layout = _layout_in(job.outputs.model)
        if layout is None or not layout.is_published:
            return None
    return f'The model has hidden_size={hidden_size} and moe_intermediate_size={expert_size}.'
