"""adapter-targets: write a MoE adapter's config so that PEFT loads all of its LoRA.

Upstream: `save_weights` lists an adapter's targets by their last name, such as `gate_proj`, in `target_modules`.

Problem: transformers 5 stores all experts of a layer in fused tensors. For most MoE models, PEFT therefore replaces the
targets `gate_proj`, `up_proj` and `down_proj` with those tensors, and skips the LoRA of dense layers and shared
experts, which have the same names. For other models it does not replace them, and skips the experts' LoRA.

Fix: after each save, add what PEFT would skip to `target_parameters` in adapter_config.json. The tensors and their
names stay as they are. Warn about the LoRA that PEFT cannot load with any config, also for a dense model.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts, peft_targets, skipped_lora
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.files import read_json, write_json
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events, swapped
from swift_guard.upstream import BRIDGE, TRAINER, Model, Original, Pipeline, later_flag, mcore_bridge

PATCH = Patch(
    group='results',
    fault="PEFT skips the LoRA of a MoE adapter's dense layers and shared experts, or that of its routed experts. This "
    'patch corrects `adapter_config.json`, and warns about the LoRA that PEFT cannot load with any config.',
    retire_when='PEFT loads all LoRA of the MoE adapters that ms-swift saves.',
    contract={'save_weights': "After the bridge's method has saved a MoE adapter, its config is rewritten."},
    changes_numbers='PEFT loads more of a saved MoE adapter.',
    swaps={BRIDGE: 'save_weights'},
    needs={TRAINER: 'bridge', BRIDGE: 'config'},
)

_REMEDY = 'Serve a merged model, which `--merge_lora true` saves during training and in `megatron export`.'


@PATCH.acts(events.SAVE.during)
def correct_saved_adapter(call: events.TrainerCall) -> Iterator[None]:
    """During a save, correct the adapter as soon as the bridge has written it, and so before any checksum is taken."""
    trainer = call.trainer
    if trainer.args.tuner_type != 'lora' or later_flag(trainer.args, 'bridge_backend') != 'mcore-bridge':
        yield
        return
    bridge = trainer.bridge
    # whole-adapter removes a dropout that training has not applied, and keeps one that it has.
    removes_dropout = settings.LORA_FLAGS.get() == 'apply'
    with swapped(bridge, save_weights=_correcting(bridge, bridge.save_weights, removes_dropout)):
        yield


@PATCH.wraps('swift.megatron.pipelines.export.export:MegatronExport.convert_mcore2hf')
def correct_exported_adapter(original: Original[None], self: Pipeline) -> None:
    """Correct the adapter that `megatron export` writes. The export creates its own bridge, so change the class."""
    bridge_class = mcore_bridge.bridge.gpt_bridge.GPTBridge
    save_weights = bridge_class.save_weights

    def save_and_correct(bridge: Any, *args: Any, **options: Any) -> None:
        _correcting(bridge, partial(save_weights, bridge), removes_dropout=True)(*args, **options)

    with swapped(bridge_class, save_weights=save_and_correct):
        original(self)


def _correcting(bridge: Any, save_weights: Original[None], removes_dropout: bool) -> Original[None]:
    """Return a function that calls the bridge's `save_weights`, and then corrects an adapter's config."""

    def save_and_correct(mg_models: list[Model], output_dir: str, *args: object, **options: object) -> None:
        save_weights(mg_models, output_dir, *args, **options)
        # ms-swift builds the model in transformers, without weights, on the rank that writes the config.
        model = getattr(bridge, 'hf_model', None)
        if options.get('peft_format') and is_rank_zero() and model is not None:
            _correct_config(model, Path(output_dir), bool(bridge.config.num_moe_experts), removes_dropout)

    return save_and_correct


def _correct_config(model: Model, folder: Path, is_moe: bool, removes_dropout: bool) -> None:
    config = read_json(folder / peft_targets.CONFIG_FILE)
    if not config:
        return
    try:
        if not is_moe and peft_targets.targets_all_modules(model, folder, config):
            return
        targets = peft_targets.find_targets(model, folder, config)
    except Exception as error:  # The checkpoint is complete, so nothing that PEFT or a model's code raises may stop it.
        reason = str(error).partition('\n')[0]
        warn_once(f'PEFT may be unable to load the saved adapter. A trial failed with: {reason} {_REMEDY}')
        return

    if not removes_dropout:
        targets.config['lora_dropout'] = config['lora_dropout']
    if targets.config != config:
        write_json(folder / peft_targets.CONFIG_FILE, targets.config)
    if targets.left_out:
        warn_once(
            f"PEFT will leave out the saved adapter's LoRA for {peft_targets.describe(targets.left_out)}, because "
            f'transformers has no such modules. The adapter is complete, and Megatron loads all of it. {_REMEDY}'
        )


def _skipped(job: JobFacts, owners: set[str]) -> str | Possibly | None:
    """Return the evidence that PEFT skips the LoRA of any of these kinds of MLP."""
    if job['tuner_type'] != 'lora' or not skipped_lora.has_convertible_experts(job) or not lora_facts.has_adapter(job):
        return None
    if not job.had_on(PATCH.name) and skipped_lora.has_corrected_targets(job):
        return None
    parts = {part for part in skipped_lora.untargeted_parts(job) if part.owner in owners}
    if not parts:
        return None
    evidence = (
        f'The {lora_facts.family(job)} adapter has LoRA for the {skipped_lora.describe(parts)}, and unpatched ms-swift '
        f'does not list them under `target_parameters`. {lora_facts.affected_files(job)}'
    )
    return skipped_lora.on_current_releases(job, evidence)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when="A MoE adapter with dense layers or shared experts, such as GLM-4.5's, DeepSeek's or Qwen3-Next's, "
        'loaded by PEFT on transformers 5',
        consequence='PEFT skips the LoRA of the dense layers and the shared experts.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=skipped_lora.ADVICE,
        corrects="the dense layers and shared experts in the config of this job's adapter",
    )
)
def peft_skips_dense_layers(job: JobFacts) -> str | Possibly | None:
    return _skipped(job, {lora_facts.DENSE, lora_facts.SHARED})


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='An adapter of Hy3, MiniMax-M2, Qwen2-MoE or Qwen3-Omni, or a MoE adapter with only `linear_fc1`, loaded '
        'by PEFT on transformers 5',
        consequence='PEFT skips the LoRA of the routed experts.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=skipped_lora.ADVICE,
        corrects="the routed experts in the config of this job's adapter",
    )
)
def peft_skips_routed_experts(job: JobFacts) -> str | Possibly | None:
    return _skipped(job, {lora_facts.ROUTED})
