"""moe-routing: choose and weigh a token's experts as the checkpoint's model does.

Upstream: `hf_to_mcore_config` takes the score function from `scoring_func`, and never reads `topk_method`. Megatron's
`topk_routing_with_score_function` adds a bias only to sigmoid scores, normalises those whenever a token has several
experts, and scores a group by its `topk // group_topk` best experts.

Problem: these models are routed differently from how they were trained and will be served:
- ERNIE-4.5 adds a bias to softmax scores. The bias is not loaded, not used and not saved.
- DeepSeek-V2 scores a group by its best expert, and DeepSeek-V3 and GLM-4.5 by its two best experts.
- A DeepSeek-V3, MiniMax-M2 or Hy3 config that transformers made has no `scoring_func`, and gets softmax with no bias.
- `norm_topk_prob: false` is ignored with sigmoid scores.

Fix: supply the score function. Where Megatron's config cannot express the routing, compute the scores in routing.py,
and let Megatron's unfused top-k choose from them. Every other router runs as before, fused or not. ERNIE's bias stays
constant in training, as it does in transformers.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.models import described, routing
from swift_guard.models.described import HfConfig
from swift_guard.models.evidence import routers
from swift_guard.models.routing import Routing
from swift_guard.patching import MCORE_BRIDGE, Overlay, Patch, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import BRIDGE, Arguments, Config, Json, Model, Original, T, Tensor, mcore, swift, torch

_ROUTER_MODULE = 'megatron.core.transformer.moe.router'
_CHECKPOINT_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='results',
    fault="Tokens go to other experts than in transformers, or get other weights. ERNIE-4.5's router bias is dropped, "
    "DeepSeek-V2's groups are scored differently, a DeepSeek-V3 config without `scoring_func` gets softmax, and "
    '`norm_topk_prob: false` is ignored with sigmoid scores.',
    retire_when='mcore-bridge builds the router that the model type has in transformers.',
    changes_numbers='The loss and the gradients of the MoE models that Megatron routes differently from transformers.',
    versions=MCORE_BRIDGE,
    fault_in={'mcore_bridge.config.parser': 'hf_to_mcore_config'},
    swaps={
        _ROUTER_MODULE: 'topk_routing_with_score_function',
        BRIDGE: 'hf_expert_bias_key',
        _CHECKPOINT_MODULE: 'dist_checkpointing',
    },
    calls={f'{_ROUTER_MODULE}:TopKRouter.routing': 'topk_routing_with_score_function'},
    needs={BRIDGE: '_peft_format', 'megatron.core.dist_checkpointing': 'load load_tensors_metadata'},
)

# The names of ERNIE's bias within a layer's MLP: in published checkpoints, and in transformers' own modules.
_ERNIE_BIAS = 'moe_statics.e_score_correction_bias'
_ERNIE_BIAS_IN_TRANSFORMERS = f'gate.{_ERNIE_BIAS}'
_MEGATRON_BIAS = 'router.expert_bias'

# `routing.corrected` for each router, so that a forward pass does not read the configs again.
_corrections: WeakKeyDictionary[Model, Routing | None] = WeakKeyDictionary()


def _has_softmax_bias(config: Config) -> bool:
    correction = routing.corrected(config)
    return correction is not None and correction.has_bias and correction.score_function == 'softmax'


def _has_added_bias(config: Config) -> bool:
    """Return whether the routers have a bias only through this patch, so that unpatched ms-swift saves none."""
    hf_config = getattr(config, 'hf_config', None)
    return hf_config is not None and (_has_softmax_bias(config) or routing.lacks_score_function(hf_config))


def _warn_of_missing_bias() -> None:
    if is_rank_zero():
        warn_once(
            "The checkpoint has no router bias, because unpatched ms-swift drops this model's bias when it converts or "
            'saves it. The bias is 0 in this job. To use the original bias, start from the original model.'
        )


@PATCH.wraps('mcore_bridge.config.parser:hf_to_mcore_config')
def complete_router_config(original: Original[Json], hf_config: HfConfig) -> Json:
    values = original(hf_config)
    if routing.lacks_score_function(hf_config):
        values['moe_router_score_function'] = 'sigmoid'
        values.setdefault('moe_router_enable_expert_bias', True)

    text = described.text_config(hf_config)
    ignores_groups = values.get('llm_model_type') == 'deepseek_v2' and getattr(text, 'topk_method', None) == 'greedy'
    if ignores_groups and values.get('moe_router_num_groups') != values.get('moe_router_group_topk'):
        values.pop('moe_router_num_groups', None)
        values.pop('moe_router_group_topk', None)
    return values


@PATCH.wraps(f'{_ROUTER_MODULE}:TopKRouter.__init__')
def add_softmax_bias(original: Original[None], self: Model, *args: object, **kwargs: object) -> None:
    """Give the router a bias without `moe_router_enable_expert_bias`, which Megatron refuses for softmax scores."""
    original(self, *args, **kwargs)
    if self.expert_bias is None and _has_softmax_bias(self.config):
        del self.expert_bias
        bias = torch.zeros(self.config.num_moe_experts, dtype=torch.float32, device=torch.cuda.current_device())
        self.register_buffer('expert_bias', bias)


@PATCH.wraps(f'{_ROUTER_MODULE}:TopKRouter.routing')
def route_as_the_checkpoint(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    if self not in _corrections:
        _corrections[self] = routing.corrected(self.config)
    correction = _corrections[self]
    if correction is None:
        return original(self, *args, **kwargs)

    module = mcore.transformer.moe.router
    choose = partial(_choose, module.topk_routing_with_score_function, self, correction)
    with swapped(module, topk_routing_with_score_function=choose):
        return original(self, *args, **kwargs)


def _choose(
    top_k: Original[tuple[Tensor, Tensor]],
    router: Model,
    correction: Routing,
    logits: Tensor,
    topk: int,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Return the experts' weights, and whether each expert is chosen. Both are [tokens, experts]."""
    scores = routing.scores(correction, logits)
    ranking = routing.ranking(correction, router.config, scores, router.expert_bias)

    # By default Megatron's function takes the largest values as they are. It also records or replays the choice.
    replay = {name: value for name, value in options.items() if name == 'router_replay'}
    _, is_chosen = top_k(ranking, topk, **replay)
    return routing.weights(correction, router.config, scores, is_chosen).to(logits.dtype), is_chosen


@PATCH.wraps(f'{BRIDGE}._set_router')
def convert_added_bias(
    original: Original[None], self: Any, mg_mlp: Model, hf_state_dict: Json, to_mcore: bool, **kwargs: object
) -> None:
    """Load or save the bias that this patch has added. Accept a checkpoint that was saved without it."""
    # An adapter holds no bias of ERNIE's, because that bias never changes.
    is_ernie = _has_softmax_bias(self.config)
    if not _has_added_bias(self.config) or (is_ernie and self._peft_format):
        return original(self, mg_mlp, hf_state_dict, to_mcore, **kwargs)

    name = self.hf_expert_bias_key
    if is_ernie:
        name = _ERNIE_BIAS_IN_TRANSFORMERS if _ERNIE_BIAS_IN_TRANSFORMERS in hf_state_dict else _ERNIE_BIAS
        kwargs['moe_router_enable_expert_bias'] = True
    if to_mcore and name not in hf_state_dict:
        kwargs['moe_router_enable_expert_bias'] = False
        if not self._peft_format:
            _warn_of_missing_bias()

    with swapped(self, hf_expert_bias_key=name):
        original(self, mg_mlp, hf_state_dict, to_mcore, **kwargs)
    if is_ernie and not to_mcore and name in hf_state_dict:
        hf_state_dict[name] = hf_state_dict[name].reshape(1, -1)
    return None


@PATCH.wraps(f'{_CHECKPOINT_MODULE}:load_mcore_checkpoint')
def accept_checkpoint_without_bias(
    original: Original[T], args: Arguments, ddp_models: list[Model], *more: object, **named: object
) -> T:
    if not ddp_models or not _has_added_bias(ddp_models[0].config):
        return original(args, ddp_models, *more, **named)
    module = swift.megatron.utils.megatron_lm_utils
    checkpointing = module.dist_checkpointing
    with swapped(module, dist_checkpointing=Overlay(checkpointing, load=partial(_load, checkpointing))):
        return original(args, ddp_models, *more, **named)


def _load(checkpointing: Any, wanted: Json, folder: str, *args: object, **kwargs: object) -> Any:
    """Load a checkpoint in Megatron's format. If it has no router bias, leave the routers' biases as they are."""
    stored_names = checkpointing.load_tensors_metadata(str(folder))
    if any(name.endswith(_MEGATRON_BIAS) for name in stored_names):
        return checkpointing.load(wanted, folder, *args, **kwargs)

    biases = {}
    chunks = [key for key in wanted if key.startswith('model')]  # one per virtual pipeline stage
    for chunk in chunks:
        for name in [name for name in wanted[chunk] if name.endswith(_MEGATRON_BIAS)]:
            biases[chunk, name] = wanted[chunk].pop(name).data
    if biases:
        _warn_of_missing_bias()

    loaded = checkpointing.load(wanted, folder, *args, **kwargs)
    for (chunk, name), bias in biases.items():
        loaded[chunk][name] = bias
    return loaded


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='An ERNIE-4.5 MoE model',
        consequence="The routers' `e_score_correction_bias` is not used, and the saved model lacks it.",
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Start from the original model. A checkpoint from unpatched ms-swift has no router bias, so it '
        'loads with a bias of 0 and a warning.',
        corrects="this job's router bias",
    )
)
def ernie_bias_dropped(job: JobFacts) -> str | None:
    return routers.ernie_bias(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when="A DeepSeek-V3, MiniMax-M2 or Hy3 config without `scoring_func`, as transformers' own classes write it",
        consequence='Experts are scored with softmax and no bias, and the saved model lacks the bias.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Start from the original model. A checkpoint from unpatched ms-swift has no router bias, so it '
        'loads with a bias of 0 and a warning.',
        corrects="the score function of this job's routers",
    )
)
def softmax_in_place_of_sigmoid(job: JobFacts) -> str | None:
    return routers.score_function(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='DeepSeek-V2 with groups of experts, as with `topk_method: group_limited_greedy`, or a sigmoid '
        'router with groups where `num_experts_per_tok // topk_group` is not 2',
        consequence='A group is scored by another number of its experts than in transformers, so tokens go to other '
        'experts.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's choice of expert groups",
    )
)
def groups_scored_differently(job: JobFacts) -> str | None:
    return routers.groups(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A sigmoid router with `norm_topk_prob: false`',
        consequence="The experts' weights are normalised all the same.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the weights of this job's experts",
    )
)
def expert_weights_normalised(job: JobFacts) -> str | None:
    return routers.normalisation(job)
