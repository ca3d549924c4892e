"""lora-merge: save the merged copy of a LoRA model without changing the weights that are being trained.

Upstream: to save a merged copy, `merge_lora_adapters` adds LoRA's update to the base weights in place. After the save,
`unmerge_lora_adapters` subtracts it again. Both handle only mcore-bridge's `LoraParallelLinear` layers.

Problem: in bf16 or fp16, (W + update) - update is not exactly W. So each save changes the base weights, and the
training depends on `--save_steps`. A vision tower has PEFT's own LoRA layers, so the merged copy lacks their update.

Fix: merge every kind of LoRA layer, into a temporary copy of its base weights. Each decoder layer is merged only while
it is exported. The copies therefore need the memory of one decoder layer, plus the layers outside the decoder.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events, swapped, user_code
from swift_guard.upstream import BRIDGE, TRAINER, Model, Parameter, Trainer, torch

PATCH = Patch(
    group='results',
    fault='To save a merged copy, LoRA is added to the weights that are being trained, and then subtracted again. That '
    "rounds them at each save. The merged copy also lacks a vision tower's LoRA.",
    retire_when='ms-swift merges every LoRA layer, and merges into a copy of the weights.',
    contract={'merge_lora_adapters': 'A save does not call this method. The patch does nothing if a plugin wraps it.'},
    changes_numbers="Saving does not round the base weights, and the merged copy has the vision tower's LoRA.",
    fault_in={TRAINER: 'merge_lora_adapters unmerge_lora_adapters'},
    swaps={TRAINER: 'merge_lora_adapters unmerge_lora_adapters', BRIDGE: '_set_layer_state'},
    needs={TRAINER: 'bridge'},
)


@PATCH.acts(events.SAVE.during)
def merge_layer_by_layer(call: events.TrainerCall) -> Iterator[None]:
    """During a save, replace the trainer's methods that merge and unmerge LoRA."""
    trainer = call.trainer
    lora_layers = _lora_layers(trainer.unwrapped_models) if trainer.args.merge_lora else []
    if not lora_layers or not _can_merge_into_copies(trainer, lora_layers):
        yield
        return

    export_layer = trainer.bridge._set_layer_state  # The bridge calls this once for each decoder layer.

    def export_merged_layer(layer: Model | None, *args: object, **kwargs: object) -> object:
        unmerged = []
        if layer is not None:  # None stands for a layer of another pipeline stage.
            unmerged = [lora_layer for lora_layer in _lora_layers([layer]) if not lora_layer.merged]
        with _merged_into_copies(unmerged):
            return export_layer(layer, *args, **kwargs)

    def merge() -> None:
        in_decoder = set(_lora_layers(_decoder_layers(trainer.unwrapped_models)))
        outside_decoder = [layer for layer in lora_layers if layer not in in_decoder]
        undo_merge.enter_context(_merged_into_copies(outside_decoder))
        undo_merge.enter_context(swapped(trainer.bridge, _set_layer_state=export_merged_layer))

    with ExitStack() as undo_merge, swapped(trainer, merge_lora_adapters=merge, unmerge_lora_adapters=undo_merge.close):
        yield


def _can_merge_into_copies(trainer: Trainer, lora_layers: list[Model]) -> bool:
    """Return whether this patch can take over the merge. If a plugin is the obstacle, warn."""
    # FP8 weights and FSDP's shards are special tensor types, whose data cannot simply be replaced by a copy.
    if any(type(weight) is not torch.nn.Parameter for weight in _base_weights(lora_layers)):
        return False

    plugin = user_code.in_methods(trainer, ('merge_lora_adapters', 'unmerge_lora_adapters'))
    if plugin and is_rank_zero():
        warn_once(
            f'LoRA is merged as in unpatched ms-swift, because {plugin} takes part in the merge. Each save may round '
            'the base weights. To avoid that, pass --merge_lora false and merge with `megatron export`.'
        )
    return not plugin


@contextmanager
def _merged_into_copies(lora_layers: list[Model]) -> Iterator[None]:
    """Inside this block, the layers' base weights are merged copies. Afterwards, the original tensors are back."""
    originals = [(weight, weight.data) for weight in _base_weights(lora_layers)]
    try:
        with torch.no_grad():
            for weight, data in originals:
                weight.data = data.clone()
            for layer in lora_layers:
                layer.merge(adapter_names=['default'])
        yield
    finally:
        for weight, data in originals:
            weight.data = data
        for layer in lora_layers:
            layer.merged_adapters.clear()


def _lora_layers(modules: Iterable[Model]) -> list[Model]:
    """Return the LoRA layers of any kind inside these modules."""
    from peft.tuners.lora import LoraLayer

    layers = []
    for module in modules:
        for submodule in module.modules():
            if isinstance(submodule, LoraLayer):
                layers.append(submodule)
    return layers


def _base_weights(lora_layers: list[Model]) -> Iterator[Parameter]:
    for layer in lora_layers:
        yield from layer.get_base_layer().parameters()


def _decoder_layers(models: list[Model]) -> Iterator[Model]:
    for model in models:
        language_model = getattr(model, 'language_model', model)  # Only a multimodal model has this attribute.
        yield from language_model.decoder.layers


# The towers of these models have layers with the names of Megatron's, so `--target_modules` can match them too.
_TOWERS_WITH_MEGATRON_NAMES = ('qwen3_vl', 'qwen3_vl_moe', 'qwen3_5', 'qwen3_5_moe', 'qwen3_omni_moe')


def _has_special_weights(job: JobFacts) -> bool:
    """Return whether the flags give the job weights that this patch cannot merge into copies."""
    return bool(job['fp8_param_gather'] or job['use_megatron_fsdp'])


def _trains_after_a_merge(job: JobFacts) -> str | Possibly | None:
    """Return the evidence that the job saves a merged copy before its last step."""
    if not job.is_16_bit or not lora_facts.merges_at_each_save(job):
        return None
    saved_steps = sorted({save.step for save in job.outputs.saves if save.step})
    if len(saved_steps) > 1:
        return f'The job trains in 16 bits, and continued after the save at step {saved_steps[0]}.'

    if job['save_strategy'] == 'epoch':
        if job['num_train_epochs'] == 1:
            return None
        evidence = 'The job trains in 16 bits, and saves a merged copy after each epoch.'
        if job['num_train_epochs']:
            return evidence
        return Possibly(f'{evidence} The job is affected if it has more than one epoch.')

    interval = job['save_steps']
    if not interval:
        return None
    evidence = f'The job trains in 16 bits, and saves a merged copy with --save_steps {interval!s:.20}.'
    known_steps = saved_steps + [logged.step for logged in job.outputs.last_steps]
    last_step = max(known_steps, default=job['train_iters'])
    if not last_step:
        return Possibly(f'{evidence} The job is affected if it has more steps than that.')
    first_step = 0
    if job.resumed_from:
        first_step = job.resumed_from.step or 0
    first_save = (first_step // interval + 1) * interval
    if first_save >= last_step:
        return None
    return f'{evidence} The first save is at step {first_save} of {last_step}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='LoRA in bf16 or fp16 that merges at each save, which is the default, and a save before the last step',
        consequence='Each save rounds the base weights that training continues with, so the result depends on '
        '`--save_steps`.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="the rounding of this job's base weights at each save",
    )
)
def saves_round_base_weights(job: JobFacts) -> str | Possibly | None:
    if _has_special_weights(job):
        return None
    return _trains_after_a_merge(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='LoRA with `--fp8_param_gather` or `--use_megatron_fsdp`, and a merged save before the last step',
        consequence='Each save rounds the base weights that training continues with. The patch does not prevent that '
        'for FP8 weights or FSDP shards.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='In later runs, pass `--merge_lora false`, and merge with `megatron export`.',
        corrects=None,
    )
)
def saves_round_fp8_or_fsdp_weights(job: JobFacts) -> str | Possibly | None:
    if not _has_special_weights(job):
        return None
    evidence = _trains_after_a_merge(job)
    if evidence and job.had_on('fewer-merges'):
        return Possibly(
            'The job has SWIFT_GUARD_MERGE=last-and-best. It is affected only if it merged before its last step, as it '
            'does for each new best checkpoint.'
        )
    return evidence


def _lora_in_towers(job: JobFacts) -> str | None:
    """Return the evidence that a tower or an aligner has LoRA."""
    if job.outputs.adapter:
        names = [name for name in job.outputs.adapter.tensor_names if '.lora_A.' in name]
        names = sorted(filter(lora_facts.is_in_tower, names))
        if names:
            return f'The adapter has LoRA outside the language model, such as {names[0]:.120}.'
        return None

    if lora_facts.uses_all_linear(job):
        flags = [f'--{flag} false' for flag in ('freeze_vit', 'freeze_aligner') if job[flag] is False]
        if flags:
            return f'The job has {" and ".join(flags)}.'
        return None

    targets = job['target_modules'] or []
    matches_by_name = isinstance(targets, list) and bool({'linear_fc1', 'linear_fc2'} & set(targets))
    if 'visual' in str(targets) or (matches_by_name and lora_facts.family(job) in _TOWERS_WITH_MEGATRON_NAMES):
        return f'The targets {targets!s:.100} match layers of the vision tower.'
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='LoRA on a vision tower or an aligner, as with `--freeze_vit false` or `--freeze_aligner false`',
        consequence='The merged copy that training saves lacks the LoRA of the vision tower or the aligner, although '
        'the adapter has it.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Run `megatron export --adapters CHECKPOINT --to_hf true`. Before ms-swift 4.2, such a checkpoint has '
        'only an mcore adapter, so pass `--mcore_adapter`. If that run also had `--no_save_optim true`, train again.',
        corrects="the vision tower and the aligner in this job's merged copies",
    )
)
def merged_copy_lacks_towers(job: JobFacts) -> str | None:
    # `--tuner_type lora_llm` trains the towers without LoRA.
    if job['tuner_type'] != 'lora' or not lora_facts.merges_at_each_save(job) or not lora_facts.has_towers(job):
        return None
    if lora_facts.has_safetensors(job) and not any(map(lora_facts.is_merged_copy, job.outputs.saves)):
        return None  # This is an adapter or an export, and both have all of the LoRA.
    evidence = _lora_in_towers(job)
    if not evidence:
        return None
    return f'{evidence} The checkpoint-N-merged folders lack what that LoRA learned from images, videos or audio.'
