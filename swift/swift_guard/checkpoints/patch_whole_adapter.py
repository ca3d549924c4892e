"""whole-adapter: save everything that a LoRA job has trained, in an adapter that PEFT can load.

Upstream: for an adapter, mcore-bridge's `GPTBridge.export_weights` yields the LoRA matrices and the modules of
`--modules_to_save`. In a "tied" model, the output layer shares the embedding's weight, and only the embedding is saved.

Problem: (1) PEFT treats the two as separate modules, so it pairs the trained embedding with the untrained output layer.
(2) The biases that `--lora_bias all` trains are not saved. (3) The adapter's config lists a dropout that was never
applied, and PEFT refuses dropout for fused experts. (4) Under pipeline parallelism, the first and the last stage sum
the tied weight's gradient together. If only one of them trains it, the job hangs.

Fix: (1, 2) Also save the output layer and the biases. (3) Save a dropout of 0 for a MoE model. (4) Train the tied
weight on both stages.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import adapter_contents, lora_facts
from swift_guard.checkpoints.adapter_contents import EMBEDDING, OUTPUT_LAYER
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger, warn_once
from swift_guard.patching import MCORE_BRIDGE, Patch, Possibly, Remedy, Severity, Topic, WrongResult, events, swapped
from swift_guard.upstream import BRIDGE, PEFT_PREFIX, Arguments, Model, Original, Tensor, mcore

PATCH = Patch(
    group='results',
    fault="A saved adapter lacks a tied model's trained output layer, and the biases of `--lora_bias all`. PEFT "
    'refuses a MoE adapter because of a dropout that was never applied. Under pipeline parallelism, the job hangs if '
    'it trains only one of a tied embedding and output layer.',
    report='https://github.com/modelscope/ms-swift/issues/5998',
    retire_when='mcore-bridge saves everything that was trained.',
    contract={
        'export_weights': 'For a saved adapter, the method also yields the tied output layer and the trained biases.'
    },
    changes_numbers='The saved adapter. Under pipeline parallelism, a tied embedding and output layer are trained '
    'together.',
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: 'export_weights'},
    swaps={'peft.tuners.lora.config:LoraConfig': 'lora_dropout'},
    needs={BRIDGE: 'hf_embed_key hf_lm_head_key _peft_modules_to_save'},
)

# The names and values of exported weights. A rank that does not write the file gets None for each value.
Exported = Iterator[tuple[str, Tensor | None]]


def _is_tied(model: Model) -> bool:
    """Return whether the output layer shares the embedding's weight. An embedding model has no output layer."""
    return not model.config.untie_embeddings_and_output_weights and model.config.task_type != 'embedding'


@PATCH.wraps('swift.megatron.utils.utils:get_modules_to_save')
def train_tied_modules_together(original: Original[list[str]], args: Arguments, model: Model) -> list[str]:
    """Return the modules to train when `--modules_to_save` names only one of a tied embedding and output layer.

    Under pipeline parallelism, add the other one. Otherwise, warn if only the output layer is named.
    """
    modules_to_save = original(args, model)

    requested = adapter_contents.tied_modules_in(args.modules_to_save)
    if not _is_tied(model) or len(requested) != 1:
        return modules_to_save

    if args.pipeline_model_parallel_size > 1:
        # Add both modules. A dict removes the duplicates and keeps the order.
        return list(dict.fromkeys([*modules_to_save, EMBEDDING, OUTPUT_LAYER]))
    if EMBEDDING not in requested and is_rank_zero():
        logger.warning(
            "--modules_to_save output_layer trains nothing, because this model's output layer uses the embedding's "
            'weight. Add word_embeddings to --modules_to_save.'
        )
    return modules_to_save


@PATCH.wraps(f'{BRIDGE}.export_weights')
def export_all_trained_weights(
    original: Original[Exported], self: Any, mg_models: list[Model], *args: object, **options: Any
) -> Exported:
    """When an adapter is saved, also yield the tied output layer and the trained biases."""
    is_saving_adapter = options.get('peft_format') and options.get('_is_saving')
    if not is_saving_adapter:
        yield from original(self, mg_models, *args, **options)
        return

    model = mcore.utils.unwrap_model(mg_models)[0]
    lora_config = model.peft_config[options.get('adapter_name', 'default')]
    biases = {}
    if lora_config.bias == 'all':
        # Only an export of the full model has the biases.
        full_model_options = {**options, 'peft_format': False}
        biases = _trained_biases(original(self, mg_models, *args, **full_model_options))

    for name, tensor in original(self, mg_models, *args, **options):
        yield name, tensor

        if name == PEFT_PREFIX + self.hf_embed_key and _is_tied(model):
            # The bridge writes this set into the adapter's config, as `modules_to_save`.
            self._peft_modules_to_save.add(self.hf_lm_head_key.removesuffix('.weight'))
            output_weight = None if tensor is None else tensor.clone()  # safetensors refuses shared memory.
            yield PEFT_PREFIX + self.hf_lm_head_key, output_weight
            continue

        module = name.removeprefix(PEFT_PREFIX).rpartition('.')[0]
        if module.endswith('.lora_A'):
            # PEFT moves a module that has LoRA to `base_layer`, and expects its bias there.
            module = module.removesuffix('.lora_A')
            bias_name = f'{PEFT_PREFIX}{module}.base_layer.bias'
        else:
            bias_name = f'{PEFT_PREFIX}{module}.bias'
        if f'{module}.bias' in biases:
            yield bias_name, biases.pop(f'{module}.bias')

    # The remaining biases belong to modules that have nothing else in the adapter.
    for name, bias in biases.items():
        yield PEFT_PREFIX + name, bias


def _trained_biases(weights: Iterable[tuple[str, Tensor | None]]) -> dict[str, Tensor | None]:
    """Return the biases that PEFT trains, which include the `dt_bias` of linear attention. A router's is frozen."""
    biases = {}
    for name, tensor in weights:
        if name.endswith(('.bias', '.dt_bias')):
            biases[name] = tensor
        elif name.endswith('_proj_bias') and is_rank_zero():
            warn_once(
                "--lora_bias all trains the experts' biases, but an adapter in safetensors cannot hold them. Serve the "
                'merged model, and resume with --mcore_adapter.'
            )
    return biases


@PATCH.acts(events.SAVE.during)
def save_moe_adapter_without_dropout(call: events.TrainerCall) -> Iterator[None]:
    """Save a MoE adapter's config with a dropout of 0, unless SWIFT_GUARD_LORA_FLAGS=apply has made dropout real."""
    trainer = call.trainer
    lora_configs = getattr(trainer.unwrapped_models[0], 'peft_config', None)
    if not lora_configs or not trainer.config.num_moe_experts or settings.LORA_FLAGS.get() == 'apply':
        yield
        return
    with swapped(lora_configs['default'], lora_dropout=0.0):
        yield


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--modules_to_save word_embeddings` on a model with tied embeddings',
        consequence='The adapter lacks the trained output layer, so PEFT pairs the trained embedding with the '
        'untrained output layer. The merged copy that training saves is complete.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Serve the merged copy, or run `megatron export --adapters FOLDER --to_hf true --merge_lora false`.',
        corrects="the output layer in this job's adapter",
    )
)
def adapter_lacks_tied_head(job: JobFacts) -> str | Possibly | None:
    return adapter_contents.tied_head(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--modules_to_save output_layer` without `word_embeddings`, on a model with tied embeddings',
        consequence="The output layer is not trained, because it uses the embedding's weight.",
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='The model is usable. To train the output layer, add `word_embeddings` to `--modules_to_save`.',
        corrects=None,
    )
)
def tied_head_not_trained(job: JobFacts) -> str | None:
    return adapter_contents.untrained_head(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--lora_bias all`, on a model with biases',
        consequence='The adapter lacks the trained biases, although the merged copy has them.',
        severity=Severity.SERIOUS,
        remedy=Remedy.NOTHING,
        advice='Serve the merged copy that training saved. No export can recover the biases from the adapter.',
        corrects="the biases in this job's adapter",
    )
)
def adapter_lacks_biases(job: JobFacts) -> str | None:
    if not lora_facts.merges_at_each_save(job):
        return None
    return adapter_contents.biases(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--lora_bias all` with `--merge_lora false`, on a model with biases',
        consequence='The adapter lacks the trained biases, and there is no merged copy that has them.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the biases in this job's adapter",
    )
)
def trained_biases_lost(job: JobFacts) -> str | None:
    if lora_facts.merges_at_each_save(job):
        return None
    return adapter_contents.biases(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--lora_bias all` on a model with linear attention, such as Qwen3.5',
        consequence='The adapter lacks the trained `dt_bias`, also under swift-guard 0.1.0.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='If training saved a merged copy, serve that copy instead. It has the trained `dt_bias`.',
        corrects="`dt_bias` in this job's adapter",
        fixed_since='0.2.0',
    )
)
def adapter_lacks_dt_bias(job: JobFacts) -> str | None:
    return adapter_contents.dt_bias(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='A MoE adapter with a `--lora_dropout` above 0, as by default, loaded by PEFT on transformers 5',
        consequence='PEFT refuses the adapter with an error, because it has no dropout for fused experts.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='Set `lora_dropout` to 0 in `adapter_config.json`.',
        corrects="the dropout in the config of this job's adapter",
    )
)
def peft_refuses_dropout(job: JobFacts) -> str | Possibly | None:
    return adapter_contents.refused_dropout(job)
