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

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, events, swapped, user_code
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
