"""Compute a MoE model's auxiliary losses from the logits of transformers' routers, with their stated strength.

The stated strength is the sum over all routers of the mean over all micro-batches, times the coefficient. transformers'
own load-balancing loss cannot serve as the reference: it pools the layers, and most models have none.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from swift_guard.patching import Versions
from swift_guard.training import aux_losses, patch_aux_loss
from swift_guard.upstream import Model, Tensor, Trainer, torch

# With any of these releases, the routers do not always get a padding mask, even with SWIFT_GUARD_AUX_LOSS=apply.
_COUNT_PAD_TOKENS = (
    Versions('megatron-core', below='0.16'),
    Versions('mcore-bridge', below='1.4'),
    Versions('ms-swift', below='4.3'),
)

# For each router, the [tokens, experts] logits of each sequence, in the order in which the sequences were run.
RouterLogits = dict[Model, list[Tensor]]


class NotComputable(Exception):
    """The auxiliary losses of this model have no reference. The message gives the reason."""


@dataclass
class AuxLosses:
    """The auxiliary losses of the compared step, and how Megatron has grouped the samples for them."""

    coefficients: dict[str, float]  # by the name of the loss
    score_function: str
    experts_per_token: int
    routers: int
    replicas: int
    micro_batches: int  # per replica
    is_padded: bool
    patch_is_on: bool  # the patch `aux-loss`, without which SWIFT_GUARD_AUX_LOSS has no effect

    @property
    def flags(self) -> str:
        """The flags that turn these losses on."""
        flags = []
        if self.coefficients.keys() - {'z_loss'}:
            flags.append('--moe_aux_loss_coeff')
        if 'z_loss' in self.coefficients:
            flags.append('--moe_z_loss_coeff')
        return ' and '.join(flags)


def describe(trainer: Trainer, routers: list[Model]) -> AuxLosses | None:
    """Return the auxiliary losses that this trainer's routers add, or None if they add none."""
    coefficients = aux_losses.coefficients(trainer.config)
    if not coefficients:
        return None
    return AuxLosses(
        coefficients=coefficients,
        score_function=trainer.config.moe_router_score_function,
        experts_per_token=trainer.config.moe_router_topk,
        routers=len(routers),
        replicas=trainer.args.data_parallel_size,
        micro_batches=trainer.args.num_microbatches,
        is_padded=not trainer.args.padding_free,
        patch_is_on=patch_aux_loss.PATCH.is_on(),
    )


@contextlib.contextmanager
def recorded_router_logits(model: Model) -> Iterator[RouterLogits]:
    """Collect the routers' logits during the block. Not every multimodal model returns them from `forward`."""
    logits: RouterLogits = defaultdict(list)

    def record(index: int, router: Model, inputs: object, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[index]
        logits[router].append(output.flatten(end_dim=-2))

    # A model declares which class of module makes its `router_logits`, and which output of that module they are.
    index_by_class = {}
    for module in model.modules():
        recorder: Any = getattr(module, 'can_record_outputs', {}).get('router_logits')
        if hasattr(recorder, 'target_class'):
            index_by_class[recorder.target_class] = recorder.index

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module) in index_by_class:
                hooks.enter_context(module.register_forward_hook(partial(record, index_by_class[type(module)])))
        yield logits


def total_loss(aux: AuxLosses, logits: RouterLogits) -> Tensor:
    """Return the sum of all auxiliary losses. The sequences must be in the order of replicas, then of micro-batches."""
    _require_reference(aux, logits)
    terms = []
    for sequences in logits.values():
        size = len(sequences) // (aux.replicas * aux.micro_batches)
        micro_batches = [sequences[start : start + size] for start in range(0, len(sequences), size)]
        for name, coefficient in aux.coefficients.items():
            terms.append(coefficient * torch.stack(_losses(name, aux, micro_batches)).mean())
    return torch.stack(terms).sum()


def _require_reference(aux: AuxLosses, logits: RouterLogits) -> None:
    """Raise NotComputable unless the recorded logits are all that the losses depend on."""
    for releases in _COUNT_PAD_TOKENS:
        if releases.match():
            raise NotComputable(f'the routers may count pad tokens with {releases}')
    if aux.score_function not in ('softmax', 'sigmoid'):
        raise NotComputable(f'the check does not know the score function {aux.score_function}')
    # Random weights give logits of both signs. Gemma 4 reports probabilities under the same name.
    usable_routers = [router for router, sequences in logits.items() if sequences[0].min() < 0]
    if len(usable_routers) != aux.routers:
        raise NotComputable(f'transformers gives the logits of {len(usable_routers)} of the {aux.routers} routers')


def _losses(name: str, aux: AuxLosses, micro_batches: list[list[Tensor]]) -> list[Tensor]:
    """Return the values of one loss of one router, of which the step takes the mean."""
    if name == 'global_aux_loss':
        return _global_balancing_losses(aux, micro_batches)

    losses = []
    for sequences in micro_batches:
        all_tokens = torch.cat(sequences)
        if name == 'z_loss':
            losses.append(all_tokens.logsumexp(dim=-1).square().mean())
        elif name == 'seq_aux_loss' and aux.is_padded:
            # Megatron divides by the mean length, so a longer sequence counts for more.
            mean_length = len(all_tokens) / len(sequences)
            losses += [_imbalance(aux, *_load_of_experts(aux, sequence), mean_length) for sequence in sequences]
        else:  # for `seq_aux_loss`, a padding-free batch is one sequence
            losses.append(_imbalance(aux, *_load_of_experts(aux, all_tokens), len(all_tokens)))
    return losses


def _global_balancing_losses(aux: AuxLosses, micro_batches: list[list[Tensor]]) -> list[Tensor]:
    """Return one loss for the n-th micro-batches of all replicas. It uses the mean token counts of the step so far."""
    losses = []
    counts_so_far = []
    for position in range(aux.micro_batches):
        of_all_replicas = micro_batches[position :: aux.micro_batches]
        all_tokens = torch.cat([torch.cat(sequences) for sequences in of_all_replicas])
        score_sums, counts = _load_of_experts(aux, all_tokens)
        counts_so_far.append(counts)
        losses.append(_imbalance(aux, score_sums, torch.stack(counts_so_far).mean(dim=0), len(all_tokens)))
    return losses


def _load_of_experts(aux: AuxLosses, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each expert's sum of scores, and how many tokens would choose it without a bias and without groups."""
    if aux.score_function == 'softmax':
        scores = logits.softmax(dim=-1)
    else:
        scores = torch.nn.functional.normalize(logits.sigmoid(), p=1, dim=-1)
    chosen = scores.topk(aux.experts_per_token).indices
    return scores.sum(dim=0), chosen.flatten().bincount(minlength=scores.shape[-1]).float()


def _imbalance(aux: AuxLosses, score_sums: Tensor, counts: Tensor, tokens: float) -> Tensor:
    """Return the load-balancing loss of the Switch Transformer, which is 1 for an even load."""
    share_of_choices = counts / (aux.experts_per_token * tokens)
    return len(counts) * torch.dot(score_sums / tokens, share_of_choices)
