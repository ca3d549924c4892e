"""recompute-padding: keep pad tokens out of the routers' statistics with `--recompute_method block`.

Upstream: mcore-bridge's `TransformerBlock._checkpointed_forward` recomputes the first `--recompute_num_layers` layers,
and calls the other layers directly. It passes the batch's padding mask only to the recomputed layers.

Problem: in the other layers, the routers count pad tokens in the load-balancing loss, in the z-loss and in the update
of their bias. So a flag that should only save memory changes the gradient.

Fix: while that method runs, give the mask to each layer that is called without one. The blocks of single models, such
as Qwen3-VL's, inherit the method. The MTP layer has its own, which passes the mask on.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.training import aux_loss_results, model_traits, trained_parts
from swift_guard.upstream import Model, Original, T

_BLOCK = 'mcore_bridge.model.modules.transformer_block:TransformerBlock'

PATCH = Patch(
    group='results',
    fault='With `--recompute_method block` and padded batches, the MoE layers that are not recomputed count pad tokens '
    "in the load-balancing loss, in the z-loss and in the update of the router's bias.",
    retire_when='mcore-bridge passes the padding mask to the layers that it does not recompute.',
    changes_numbers="A MoE model's auxiliary losses and router biases, with `--recompute_method block` and padding.",
    fault_in={_BLOCK: '_checkpointed_forward'},
    swaps={_BLOCK: '_layer_forward'},
)


@PATCH.wraps(f'{_BLOCK}._checkpointed_forward')
def pass_mask_to_every_layer(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    padding_mask = kwargs.get('padding_mask')
    if padding_mask is None or self.config.recompute_method != 'block':
        return original(self, *args, **kwargs)

    layer_forward = self._layer_forward

    def layer_forward_with_mask(*layer_args: object, **layer_kwargs: object) -> object:
        if layer_kwargs.get('padding_mask') is None:
            layer_kwargs['padding_mask'] = padding_mask
        return layer_forward(*layer_args, **layer_kwargs)

    # The recomputation in the backward pass comes after this block, but those layers have the mask already.
    with swapped(self, _layer_forward=layer_forward_with_mask):
        return original(self, *args, **kwargs)


def _has_pad_tokens(job: JobFacts) -> bool:
    """Return whether a padded micro-batch needs padding. A single sequence needs none, unless it is split."""
    has_pairs = job['rlhf_type'] in ('dpo', 'rm') or job['task_type'] in ('embedding', 'generative_reranker')
    return has_pairs or job['micro_batch_size'] != 1 or job.has_sequence_parallel or job.cp > 1


@PATCH.detects(
    WrongResult(
        topic=Topic.ROUTERS,
        when='A MoE model with an auxiliary loss or a router bias, `--recompute_method block` and '
        '`--padding_free false`',
        consequence='The layers that are not recomputed count pad tokens in the auxiliary losses and in the update of '
        "the router's bias.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the token counts of this job's routers",
        releases=Versions('mcore-bridge', '1.4'),  # earlier releases give no layer a padding mask
    )
)
def pad_tokens_counted(job: JobFacts) -> str | None:
    if job['recompute_method'] != 'block' or job['recompute_granularity'] != 'full' or job.is_export:
        return None
    if not model_traits.is_padded(job) or not _has_pad_tokens(job):
        return None
    recomputed = job['recompute_num_layers'] or 0
    layers = model_traits.layers_per_chunk(job)
    if layers is not None and recomputed >= layers:
        return None

    losses = aux_loss_results.losses_of(job)
    if losses:
        effect = aux_loss_results.describe(losses)
    elif _updates_router_bias(job):
        effect = 'The routers update their bias'
    else:
        return None
    if not job.releases.within(Versions('megatron-core', '0.16')):  # earlier routers take no padding mask
        return None
    return f'{effect}, the batches are padded, and --recompute_num_layers is {recomputed:d}.'


def _updates_router_bias(job: JobFacts) -> bool:
    if not model_traits.has_router_bias(job) or not model_traits.bias_update_rate(job):
        return False
    if trained_parts.trains_weights(job, trained_parts.routers(job)):
        return True
    return not model_traits.lora_freezes_router_bias(job)
