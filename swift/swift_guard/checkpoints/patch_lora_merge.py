from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, events, swapped, user_code
from swift_guard.upstream import TRAINER, Model, torch

PATCH = Patch(
    group='results',
    fault='To save a merged copy, LoRA is added to the weights in training and subtracted again, which rounds them at '
    "each save. The copy lacks a vision tower's LoRA.",
    retire_when='ms-swift merges every LoRA layer, and into a copy.',
    contract={'merge_lora_adapters': 'A save does not call this method. The patch steps aside if a plugin wraps it.'},
    changes_numbers="Saving no longer rounds the base weights, and the merged copy has the vision tower's LoRA.",
    fault_in={TRAINER: 'merge_lora_adapters unmerge_lora_adapters'},
    swaps={
        TRAINER: 'merge_lora_adapters unmerge_lora_adapters',
        'mcore_bridge.bridge.gpt_bridge:GPTBridge': '_set_layer_state',
    },
    needs={TRAINER: 'bridge'},
)


def _lora_layers(modules: Iterable[Model]) -> list[Model]:
    from peft.tuners.lora import LoraLayer

    return [inner for module in modules for inner in module.modules() if isinstance(inner, LoraLayer)]


@contextmanager
def _merged_into_copies(layers: list[Model]) -> Iterator[None]:
    kept = [(weight, weight.data) for layer in layers for weight in layer.get_base_layer().parameters()]
    try:
        with torch.no_grad():
            for weight, data in kept:
                weight.data = data.clone()
            for layer in layers:
                layer.merge(adapter_names=['default'])
        yield
    finally:
        for weight, data in kept:
            weight.data = data
        for layer in layers:
            layer.merged_adapters.clear()


@PATCH.acts(events.SAVE.during)
def merge_layer_by_layer(call: events.TrainerCall) -> Iterator[None]:
    """So the copies need the room of one decoder layer, and of what lies outside the decoder."""
    trainer = call.trainer
    layers = _lora_layers(trainer.unwrapped_models) if trainer.args.merge_lora else []
    weights = (weight for layer in layers for weight in layer.get_base_layer().parameters())
    if not layers or any(type(weight) is not torch.nn.Parameter for weight in weights):  # FP8 or sharded by FSDP
        yield
        return
    if plugin := user_code.in_methods(trainer, ('merge_lora_adapters', 'unmerge_lora_adapters')):
        if is_rank_zero():
            warn_once(
                f'LoRA is merged as in unpatched ms-swift, because {plugin} takes part in that. Each save may round '
                'the base weights. To avoid that, pass --merge_lora false and merge with `megatron export`.'
            )
        yield
        return
    export_layer = trainer.bridge._set_layer_state

    def export_merged(layer: Model | None, *args: object, **kwargs: object) -> object:
        with _merged_into_copies([each for each in _lora_layers(filter(None, [layer])) if not each.merged]):
            return export_layer(layer, *args, **kwargs)

    def merge() -> None:
        decoders = (getattr(model, 'language_model', model).decoder for model in trainer.unwrapped_models)
        later = set(_lora_layers(layer for decoder in decoders for layer in decoder.layers))
        merging.enter_context(_merged_into_copies([layer for layer in layers if layer not in later]))
        merging.enter_context(swapped(trainer.bridge, _set_layer_state=export_merged))

    with ExitStack() as merging, swapped(trainer, merge_lora_adapters=merge, unmerge_lora_adapters=merging.close):
        yield
