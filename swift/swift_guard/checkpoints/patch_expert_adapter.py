"""expert-adapter: load or merge the LoRA weights that PEFT would skip.

Upstream: `swift export` and `swift infer` load an adapter through PEFT, in `prepare_adapter`. An adapter from Megatron
has a separate pair of LoRA matrices for each expert.

Problem: transformers stores all experts of a layer in fused tensors. (1) With the config that unpatched ms-swift saves,
PEFT skips the LoRA of most MoE models' dense layers and shared experts. (2) For models such as Qwen3.5-MoE, PEFT finds
no module for the experts' matrices with any config. Nor does it for a GLM-4 adapter with `gate_proj` and `up_proj`.
(3) An adapter may name its modules as the checkpoint does, where the model has other names. That is so for
Qwen3-Embedding, and for Qwen2-VL and Qwen2.5-VL from unpatched ms-swift. In each case, the exported or served model has
the untrained weights.

Fix: (1) Give PEFT a corrected copy of the config. (2) With `--merge_lora true`, add each update, scale * B @ A, to its
part of the fused tensor. Otherwise only warn. A server can switch between adapters, so only a merge may change the base
weights. (3) Give PEFT a copy with the names of the model's modules.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts, module_names, peft_targets, skipped_lora
from swift_guard.files import read_json, write_json
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import PEFT_PREFIX, Arguments, Model, Original, Tensor, torch

PATCH = Patch(
    group='results',
    fault="PEFT skips an adapter's experts where transformers stores them fused, as for Qwen3.5-MoE. For other MoE "
    'models, it skips the dense layers and shared experts of an adapter from unpatched ms-swift. It skips all of '
    'an adapter of Qwen3-Embedding, and of Qwen2-VL or Qwen2.5-VL from unpatched ms-swift. `swift export '
    '--merge_lora` and `swift infer` then use the untrained weights.',
    report='https://github.com/modelscope/ms-swift/issues/9030',
    retire_when="PEFT reads all of the LoRA in these models' adapters.",
    contract={'prepare_adapter': 'The function may get a temporary folder with a corrected copy of an adapter.'},
    changes_numbers='A merged export includes the LoRA of experts and dense layers. `swift infer` uses all of the LoRA '
    'that PEFT can load.',
)

# The name of an MLP's A matrix. `owner` is the experts' module if there is an expert's index, and otherwise the MLP.
_LORA_A = re.compile(
    r'base_model\.model\.(?P<owner>.*?)(\.(?P<expert>\d+))?\.(?P<projection>gate|up|gate_up|down)_proj\.lora_A\.weight'
)
_REMEDY = 'Use the merged copy that training saved, or make one with `megatron export --merge_lora true`.'


@PATCH.wraps('swift.pipelines.utils:prepare_adapter')
def add_expert_lora(original: Original[Model], args: Arguments, model: Model, adapters: Any = None) -> Model:
    """Let PEFT load the adapters. Then merge the LoRA that it has skipped, or warn that it is missing."""
    folders = args.adapters if adapters is None else adapters
    left_out: dict[str, list[str]] = {}
    with TemporaryDirectory() as scratch:
        loadable = []
        for index, folder in enumerate(folders):
            corrected, left_out[folder] = _loadable_copy(model, folder, Path(scratch, str(index)))
            loadable.append(corrected)
        if loadable != list(folders):
            adapters = loadable
        adapted = original(args, model, adapters)

    for folder in folders:
        file = Path(folder, peft_targets.WEIGHTS_FILE)
        if not file.is_file() or not hasattr(adapted, 'peft_config'):
            continue
        handled = _merge_into_fused_weights(file, model, adapted.peft_config['default'], args)
        missing = [module for module in left_out[folder] if module not in handled]
        if missing:
            logger.warning(
                f'PEFT cannot load the LoRA of {folder} for {peft_targets.describe(missing)}, so the model has the '
                f'untrained weights there. {_REMEDY}'
            )
    return adapted


def _loadable_copy(model: Model, folder: str, scratch: Path) -> tuple[str, list[str]]:
    """Return the folder from which PEFT loads the most of an adapter, and the modules that it skips even so."""
    config = read_json(Path(folder, peft_targets.CONFIG_FILE)) or {}
    if config.get('peft_type') != 'LORA' or not Path(folder, peft_targets.WEIGHTS_FILE).is_file():
        return folder, []

    is_moe = getattr(getattr(model, 'model_info', None), 'is_moe_model', False)
    try:
        folder = _with_names_of_modules(model, folder, scratch / 'names')
        if not is_moe and peft_targets.targets_all_modules(model, Path(folder), config):
            return folder, []
        targets = peft_targets.find_targets(model, Path(folder), config)
    except Exception as error:  # If the adapter itself is at fault, PEFT raises the error again when it loads it.
        reason = str(error).partition('\n')[0]
        logger.warning(f"PEFT may skip some of the adapter's LoRA. A trial failed with: {reason} {_REMEDY}")
        return folder, []
    if targets.config == config:
        return folder, targets.left_out

    added = set(targets.config.get('target_parameters') or []) - set(config.get('target_parameters') or [])
    if added and getattr(model, 'is_quantized', False):  # PEFT cannot add an update to a parameter of packed values.
        return folder, [*targets.left_out, *added]

    _link_files(folder, scratch / 'config', except_for=peft_targets.CONFIG_FILE)
    write_json(scratch / 'config' / peft_targets.CONFIG_FILE, targets.config)
    return str(scratch / 'config'), targets.left_out


def _with_names_of_modules(model: Model, folder: str, scratch: Path) -> str:
    """Return a folder in which the adapter's tensors are named after the model's modules."""
    file = Path(folder, peft_targets.WEIGHTS_FILE)
    renames = module_names.find_renames(model, module_names.saved_names(file))
    if not renames:
        return folder
    _link_files(folder, scratch, except_for=file.name)
    module_names.write_renamed(file, scratch / file.name, renames)
    return str(scratch)


def _link_files(folder: str, scratch: Path, except_for: str) -> None:
    """Fill a new folder with links to an adapter's files. The adapter's own folder may be read-only."""
    scratch.mkdir(parents=True)
    for path in Path(folder).absolute().iterdir():
        if path.name != except_for:
            (scratch / path.name).symlink_to(path)


def _merge_into_fused_weights(file: Path, model: Model, lora_config: Any, args: Arguments) -> set[str]:
    """Add the LoRA in `file` to the fused weights that PEFT has skipped, or warn. Return the modules of that LoRA."""
    from safetensors import safe_open

    is_merging = getattr(args, 'merge_lora', False)
    weights = dict(model.named_parameters())
    handled = set()
    unmerged = []
    with safe_open(file, 'pt') as saved:
        names = saved.keys()
        if is_merging and any('.mtp.' in name for name in names):
            logger.warning(
                'The merged model lacks the trained MTP layers, because transformers has no MTP layers. To keep them, '
                'use `megatron export`.'
            )

        for name in names:
            match = _LORA_A.fullmatch(name)
            target = None if match is None else _part_of_fused_weight(model, weights, match)
            if target is None:
                continue
            module = name.removeprefix(PEFT_PREFIX).removesuffix('.lora_A.weight')
            handled.add(module)
            # A weight on the meta device has no values that could be changed.
            if not is_merging or target.is_meta:
                unmerged.append(module)
                continue

            lora_a = saved.get_tensor(name).float()
            lora_b = saved.get_tensor(name.replace('lora_A', 'lora_B')).float()
            if target.shape[:-1].numel() != len(lora_b) or target.shape[-1] != lora_a.shape[1]:
                unmerged.append(module)
                continue
            update = (lora_b @ lora_a).to(target.device).view(target.shape)
            target.copy_(torch.add(target.float(), update, alpha=_lora_scale(lora_config, lora_rank=len(lora_a))))

    if unmerged:
        logger.warning(
            f'PEFT cannot load the LoRA of {file.parent} for {peft_targets.describe(unmerged)}, so the model has the '
            f'untrained experts or MLPs. {_REMEDY}'
        )
    return handled


def _part_of_fused_weight(model: Model, weights: dict[str, Any], lora_name: re.Match[str]) -> Tensor | None:
    """Return a view of the weight that this LoRA updates, with the inputs last. Return None if PEFT handles it."""
    owner = lora_name['owner']
    projection = lora_name['projection']
    is_interleaved = False

    if lora_name['expert'] is None:
        # PEFT moves a module to `base_layer` if the config names it, even if the adapter has nothing for it.
        weight = weights.get(f'{owner}.gate_up_proj.weight', weights.get(f'{owner}.gate_up_proj.base_layer.weight'))
        if weight is None or projection not in ('gate', 'up'):
            return None
        matrix: Tensor = weight.data
    else:
        fused_name = 'down_proj' if projection == 'down' else 'gate_up_proj'
        weight = weights.get(f'{owner}.{fused_name}')
        if weight is None:  # Where PEFT has adapted the experts itself, their weights have other names.
            return None
        matrix = weight.data[int(lora_name['expert'])]
        experts = model.get_submodule(owner)
        if _is_transposed(experts):
            matrix = matrix.T
        is_interleaved = type(experts).__name__ == 'GptOssExperts'

    if projection == 'down':
        return matrix
    # Arrange the rows as [projection, out, in]. The gate's rows come first, or alternate with the up projection's.
    both = matrix.unflatten(0, (2, -1))
    if is_interleaved:
        both = matrix.unflatten(0, (-1, 2)).transpose(0, 1)
    parts: dict[str, Tensor] = {'gate': both[0], 'up': both[1], 'gate_up': both}
    return parts[projection]


def _is_transposed(experts: Model) -> bool:
    """Return whether fused experts are stored as [expert, in, out]."""
    gate_up = getattr(experts, 'gate_up_proj', None)
    down = getattr(experts, 'down_proj', None)
    if gate_up is None or down is None:
        return False
    # The shapes are [hidden, 2 * ffn] and [ffn, hidden], and otherwise the reverse. No sizes satisfy both.
    return bool(gate_up.shape[1] == down.shape[2] and gate_up.shape[2] == 2 * down.shape[1])


def _lora_scale(lora_config: Any, lora_rank: int) -> float:
    if lora_config.use_rslora:
        return lora_config.lora_alpha / lora_rank**0.5
    return lora_config.lora_alpha / lora_rank


_MERGE_ADVICE = (
    'The adapter is intact. Serve the merged copy that training saved, or run `swift export --merge_lora true` with '
    'swift-guard. Plain PEFT and `swift infer` cannot load the LoRA of these experts, even with the patch.'
)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`swift export --merge_lora true` or `swift infer` with an adapter of Qwen3.5-MoE, or with any LoRA on '
        'fused experts before PEFT 0.19',
        consequence="The exported or served model's experts lack their LoRA.",
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=_MERGE_ADVICE,
        corrects="the experts in `swift export --merge_lora true` of this job's adapter",
    )
)
def fused_experts_left_out(job: JobFacts) -> str | Possibly | None:
    if job['tuner_type'] != 'lora':
        return None
    evidence = skipped_lora.unloadable_experts(job, skipped_lora.QWEN3_5_MOE) or skipped_lora.experts_under_old_peft(
        job
    )
    return skipped_lora.when_loaded(job, evidence) or skipped_lora.untried_experts(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`swift export --merge_lora true` or `swift infer` with an adapter of Qwen3-VL-MoE, Llama 4 or gpt-oss',
        consequence="The exported or served model's experts lack some or all of their LoRA.",
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=_MERGE_ADVICE,
        corrects="the experts in `swift export --merge_lora true` of this job's adapter",
        fixed_since='0.2.0',
    )
)
def transposed_experts_left_out(job: JobFacts) -> str | None:
    if job['tuner_type'] != 'lora':
        return None
    return skipped_lora.when_loaded(job, skipped_lora.unloadable_experts(job, skipped_lora.TRANSPOSED_EXPERTS))


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`swift export --merge_lora true` or `swift infer` with an adapter of Qwen3-Embedding, or with one that '
        'has a fault of `adapter-targets` or `adapter-names`',
        consequence='The exported or served model lacks what PEFT skips. For Qwen2-VL, Qwen2.5-VL and Qwen3-Embedding, '
        'that is all of the training.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='The adapter is intact, and `swift export` and `swift infer` load it correctly with swift-guard. '
        '`megatron export` does not make an adapter of Qwen3-Embedding loadable in plain PEFT.',
        corrects="`swift export` and `swift infer` with this job's adapter",
        fixed_since='0.2.0',
    )
)
def skipped_lora_left_out(job: JobFacts) -> str | Possibly | None:
    if job['tuner_type'] != 'lora':
        return None
    return skipped_lora.when_loaded(job, skipped_lora.embedding_names(job)) or skipped_lora.if_loaded_by_swift(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='A model that `swift export --merge_lora true` merged without the patch, where PEFT skipped some LoRA',
        consequence="The merged model has the base model's weights where PEFT skipped the adapter's LoRA.",
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='The adapter is intact. Run `swift export --merge_lora true` again with swift-guard, into a new folder.',
        corrects=None,  # The run record says which patches the training had, and nothing about a later export.
    )
)
def export_lacks_lora(job: JobFacts) -> str | Possibly | None:
    export = lora_facts.swift_export(job)
    if export is None:
        return None
    return skipped_lora.fault_of_export(job, export)
