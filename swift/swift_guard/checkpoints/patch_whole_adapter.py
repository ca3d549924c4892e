from collections.abc import Iterator
from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import MCORE_BRIDGE, Patch, events, swapped
from swift_guard.upstream import Arguments, Model, Original, Tensor, mcore

_BRIDGE = 'mcore_bridge.bridge.gpt_bridge:GPTBridge'
PATCH = Patch(
    group='results',
    fault="A saved adapter lacks a tied model's trained head and the biases of `--lora_bias all`, and PEFT refuses an "
    'MoE adapter for a dropout that was never applied. Training one end of a tied pair hangs a pipeline.',
    report='https://github.com/modelscope/ms-swift/issues/5998',
    retire_when='mcore-bridge saves all that was trained.',
    contract={'export_weights': 'For a saved adapter it also yields the tied head and the trained biases.'},
    changes_numbers='The saved adapter. Under pipeline parallelism, both ends of a tied embedding are trained.',
    versions=MCORE_BRIDGE,
    fault_in={_BRIDGE: 'export_weights'},
    swaps={'peft.tuners.lora.config:LoraConfig': 'lora_dropout'},
    needs={_BRIDGE: 'hf_embed_key hf_lm_head_key _peft_modules_to_save'},
)
_PREFIX = 'base_model.model.'
_TIED = ('word_embeddings', 'output_layer')
Exported = Iterator[tuple[str, Tensor | None]]  # ranks that do not write get None


def _is_tied(model: Model) -> bool:
    return not model.config.untie_embeddings_and_output_weights and model.config.task_type != 'embedding'


@PATCH.wraps('swift.megatron.utils.utils:get_modules_to_save')
def train_both_ends(original: Original[list[str]], args: Arguments, model: Model) -> list[str]:
    names = original(args, model)
    ends = {name.rpartition('.')[2] for name in args.modules_to_save if name.endswith(_TIED)}
    ends |= {_TIED[0]} if 'all-embedding' in args.modules_to_save else set()
    if _is_tied(model) and len(ends) == 1:
        if args.pipeline_model_parallel_size > 1:  # the first and the last stage sum this gradient together
            return list(dict.fromkeys([*names, *_TIED]))
        if _TIED[0] not in ends and is_rank_zero():
            logger.warning("--modules_to_save output_layer trains nothing: it is tied. Add 'word_embeddings'.")
    return names


@PATCH.wraps(f'{_BRIDGE}.export_weights')
def add_what_was_trained(
    original: Original[Exported], self: Any, mg_models: list[Model], *args: object, **options: Any
) -> Exported:
    if not (options.get('peft_format') and options.get('_is_saving')):
        yield from original(self, mg_models, *args, **options)
        return
    model, biases = mcore.utils.unwrap_model(mg_models)[0], {}
    if model.peft_config[options.get('adapter_name', 'default')].bias == 'all':
        whole = original(self, mg_models, *args, **{**options, 'peft_format': False})
        biases = {name.removesuffix('.bias'): bias for name, bias in whole if name.endswith('.bias')}
    for name, tensor in original(self, mg_models, *args, **options):
        yield name, tensor
        module = name.removeprefix(_PREFIX).rpartition('.')[0]
        if name == _PREFIX + self.hf_embed_key and _is_tied(model):
            self._peft_modules_to_save.add(self.hf_lm_head_key.removesuffix('.weight'))
            yield _PREFIX + self.hf_lm_head_key, None if tensor is None else tensor.clone()
        elif (adapted := module.removesuffix('.lora_A')) in biases:
            inner = '' if adapted == module else '.base_layer'
            yield f'{_PREFIX}{adapted}{inner}.bias', biases.pop(adapted)
    yield from ((f'{_PREFIX}{module}.bias', bias) for module, bias in biases.items())


@PATCH.acts(events.SAVE.during)
def claim_no_dropout_that_was_not_applied(call: events.TrainerCall) -> Iterator[None]:
    """PEFT has no dropout for fused experts."""
    trainer = call.trainer
    configs = getattr(trainer.unwrapped_models[0], 'peft_config', None)
    if not configs or not trainer.config.num_moe_experts or settings.LORA_FLAGS.get() == 'apply':
        yield
        return
    with swapped(configs['default'], lora_dropout=0.0):
        yield
