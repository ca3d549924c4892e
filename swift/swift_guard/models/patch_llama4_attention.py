"""llama4-attention: apply Llama 4's attention chunks and its attention temperature.

Upstream: `Llama4Loader` builds ordinary causal attention for every layer.

Problem: in Llama 4, a layer with RoPE attends only within chunks of `attention_chunk_size` tokens, and a layer without
RoPE scales its queries up every `floor_scale` tokens. Both are 8,192 in the published models. So on longer samples,
Megatron trains another model than the one that is served.

Fix: scale the queries, and call the attention kernel once per chunk. That needs nothing new from the kernel, and leaves
shorter samples as they were. Under context parallelism nothing is changed, and `model-config` warns.
"""

from functools import partial
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.log import warn_once
from swift_guard.models import described, llama4
from swift_guard.models.evidence import config_keys, jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Model, Original, Tensor, torch

PATCH = Patch(
    group='results',
    fault='Llama 4 is trained without its attention chunks and its attention temperature, which both begin at 8,192 '
    'tokens. With YaRN or LongRoPE, its attention scores are also too large.',
    retire_when="mcore-bridge implements Llama 4's chunks and temperature.",
    changes_numbers='The loss and the gradients of Llama 4 on samples that reach `attention_chunk_size` or '
    '`floor_scale`, and with YaRN or LongRoPE.',
    versions=MCORE_BRIDGE,
    fault_in={
        'mcore_bridge.config.parser': 'hf_to_mcore_config',
        'mcore_bridge.model.mm_gpts.llama4:Llama4Loader': 'get_transformer_layer_spec',
    },
)


@PATCH.wraps('mcore_bridge.model.register:ModelLoader.build_model')
def add_chunks_and_temperature(original: Original[Model], self: Any, *args: object, **kwargs: object) -> Model:
    model = original(self, *args, **kwargs)
    text = described.text_config(self.config.hf_config)
    if described.family(text) != 'llama4':
        return model

    # YaRN and LongRoPE scale the rotated queries and keys. Llama 4 then normalises them, which undoes the scaling.
    # Megatron normalises first, so it must not scale.
    if self.config.qk_l2_norm:
        self.config.attention_scaling = 1.0
    if not llama4.has_complete_samples(self.config):
        return model

    for layer in getattr(model, 'language_model', model).decoder.layers:
        index = layer.layer_number - 1
        kernel = layer.self_attention.core_attention
        kernel.forward = partial(_attend, kernel, llama4.chunk_size(text, index), llama4.temperature(text, index))
    return model


def _attend(
    kernel: Model,
    chunk_size: int | None,
    temperature: llama4.Temperature | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: object,
    **kwargs: Any,
) -> Tensor:
    """Run the attention of one layer, on inputs of the shape [tokens, batch, heads, head_size]."""
    attend: Original[Tensor] = partial(type(kernel).forward, kernel)
    length = len(query)
    needs_temperature = temperature is not None and length >= temperature.floor_scale
    needs_chunks = chunk_size is not None and length > chunk_size

    # ms-swift's own template for Llama 4 refuses packed batches, so only a plugin's template gets here with one.
    if kwargs.get('packed_seq_params') is not None:
        if needs_temperature or needs_chunks:
            warn_once(
                "Llama 4's attention_chunk_size and attn_temperature_tuning are not applied to packed batches, so "
                'long samples are trained differently from how transformers runs them. Pass --padding_free false.'
            )
        return attend(query, key, value, attention_mask, *args, **kwargs)

    if temperature and needs_temperature:
        factors = temperature.factors(length, query.device)
        query = (query * factors[:, None, None, None]).to(query.dtype)
    if not chunk_size or not needs_chunks:
        return attend(query, key, value, attention_mask, *args, **kwargs)

    outputs = []
    for chunk in zip(query.split(chunk_size), key.split(chunk_size), value.split(chunk_size), strict=True):
        # Transformer Engine refuses a view that does not begin at the start of its storage.
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in chunk]
        # The mask is for the entire sample, and is not needed: padding comes last, so causal attention hides it.
        outputs.append(attend(*copies, None, *args, **kwargs))
    return torch.cat(outputs)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Llama 4 with samples of more than 8,192 tokens',
        consequence='Attention has no chunks and no temperature.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's attention on long samples",
    )
)
def chunks_and_temperature_ignored(job: JobFacts) -> jobs.Answer:
    if job.cp > 1:  # model-config declares this case
        return None
    return config_keys.llama4_long_samples(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Llama 4 with YaRN or LongRoPE and `use_qk_norm`',
        consequence='The attention scores are too large.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the scale of this job's attention scores",
    )
)
def attention_scores_too_large(job: JobFacts) -> str | None:
    return config_keys.llama4_scaled_scores(job)
