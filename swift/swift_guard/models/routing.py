"""Describe how a router chooses and weighs its experts: as the checkpoint means it, and as Megatron does it."""

from typing import NamedTuple

from swift_guard.models import described
from swift_guard.models.described import HfConfig
from swift_guard.upstream import Config, Tensor, torch

# transformers' classes for these models always use sigmoid scores and a bias. They have no key that says so.
_SIGMOID_WITH_GROUPS = {'deepseek_v3', 'deepseek_v32', 'dots1', 'glm4_moe', 'glm4_moe_lite', 'glm4v_moe', 'glm_moe_dsa'}
_SIGMOID_WITHOUT_GROUPS = {'hy_v3', 'minimax_m2'}
_SOFTMAX_NORMALISED_ON_REQUEST = {'olmoe', 'qwen2_moe', 'qwen3_moe', 'qwen3_next', 'qwen3_omni_moe'}
_SOFTMAX_ALWAYS_NORMALISED = {'gpt_oss', 'qwen3_5_moe', 'qwen3_vl_moe'}
# The keys from which upstream reads the score function.
_SCORE_FUNCTION_KEYS = ('scoring_func', 'score_function', 'moe_router_use_sigmoid')
_SIGMOID_ONLY_BY_KEY = {'deepseek_v3', 'deepseek_v32', 'hy_v3', 'minimax_m2'}

# The model types whose own code follows DeepSeek's, in which `topk_method` names the way to choose.
_WITH_DEEPSEEK_CODE = {'deepseek_v2', 'deepseek_v3', 'kimi_k2'}
# `topk_method` -> how many of a group's best experts make up the group's score.
_EXPERTS_PER_GROUP_SCORE = {'greedy': None, 'group_limited_greedy': 1, 'noaux_tc': 2}


class Routing(NamedTuple):
    score_function: str  # softmax or sigmoid
    has_bias: bool  # whether a bias is added to the scores for the choice. The weights never include it
    experts_per_group_score: int | None  # None if a token may choose from all groups
    normalises: bool  # whether the chosen experts' weights are divided by their sum


def of_checkpoint(hf_config: HfConfig) -> Routing | None:
    """Return the routing that the checkpoint's model class does, or None if that is not known."""
    text = described.text_config(hf_config)
    name = described.family(text)
    if name is None:
        return _of_own_code(text)
    if name in _SIGMOID_WITH_GROUPS:
        return Routing('sigmoid', True, _group_score(text, 'noaux_tc'), bool(text.norm_topk_prob))
    if name in _SIGMOID_WITHOUT_GROUPS:
        return Routing('sigmoid', True, None, True)
    if name in _SOFTMAX_NORMALISED_ON_REQUEST:
        return Routing('softmax', False, None, bool(text.norm_topk_prob))
    if name in _SOFTMAX_ALWAYS_NORMALISED:
        return Routing('softmax', False, None, True)
    if name == 'ernie4_5_moe':
        return Routing('softmax', True, None, True)
    if name == 'deepseek_v2' and text.topk_method in _EXPERTS_PER_GROUP_SCORE:
        return Routing('softmax', False, _group_score(text, text.topk_method), False)
    return None


def _of_own_code(text: HfConfig) -> Routing | None:
    """Return the routing of a publisher's own code, but only where the config states all of it."""
    model_type = getattr(text, 'model_type', None)
    if model_type == 'ernie4_5_moe' and getattr(text, 'moe_use_aux_free', False):
        return Routing('softmax', True, None, True)

    keys = ('topk_method', 'scoring_func', 'norm_topk_prob', 'num_experts_per_tok')
    if model_type not in _WITH_DEEPSEEK_CODE or any(getattr(text, key, None) is None for key in keys):
        return None
    if text.topk_method not in _EXPERTS_PER_GROUP_SCORE:
        return None
    return Routing(
        score_function=text.scoring_func,
        has_bias=text.topk_method == 'noaux_tc',
        experts_per_group_score=_group_score(text, text.topk_method),
        normalises=bool(text.norm_topk_prob) and text.num_experts_per_tok > 1,
    )


def _leaves_out_groups(groups: int | None, chosen_groups: int | None) -> bool:
    return bool(groups and chosen_groups and chosen_groups < groups)


def _group_score(text: HfConfig, topk_method: str) -> int | None:
    if not _leaves_out_groups(getattr(text, 'n_group', None), getattr(text, 'topk_group', None)):
        return None
    return _EXPERTS_PER_GROUP_SCORE[topk_method]


def lacks_score_function(hf_config: HfConfig) -> bool:
    """Return whether the model has sigmoid scores and a bias that upstream does not learn of from this config."""
    text = described.text_config(hf_config)
    if described.family(text) not in _SIGMOID_ONLY_BY_KEY:
        return False
    return all(getattr(text, key, None) is None for key in _SCORE_FUNCTION_KEYS)


def describe_groups(of: Routing) -> str:
    """Return the words for how a routing treats groups of experts, to follow a subject such as "The model"."""
    if of.experts_per_group_score is None:
        return 'chooses from all groups of experts'
    return f'scores a group of experts by its best {of.experts_per_group_score}'


def of_megatron(config: Config) -> Routing:
    """Return the routing that unpatched Megatron does with this config."""
    experts_per_group_score = None
    if _leaves_out_groups(config.moe_router_num_groups, config.moe_router_group_topk):
        experts_per_group_score = config.moe_router_topk // config.moe_router_group_topk

    if config.moe_router_score_function == 'sigmoid':
        normalises = config.moe_router_topk > 1  # whatever `norm_topk_prob` says
    else:
        normalises = not config.moe_router_pre_softmax
    return Routing(
        config.moe_router_score_function, config.moe_router_enable_expert_bias, experts_per_group_score, normalises
    )


def corrected(config: Config) -> Routing | None:
    """Return the routing that must replace Megatron's, or None if Megatron's can stay.

    Only what Megatron's config cannot express is corrected. The rest may be the user's choice, made with
    --megatron_extra_kwargs.
    """
    hf_config = getattr(config, 'hf_config', None)
    if hf_config is None or not config.num_moe_experts:
        return None
    wanted = of_checkpoint(hf_config)
    built = of_megatron(config)
    if wanted is None or wanted.score_function != built.score_function:
        return None

    routing = built
    if wanted.experts_per_group_score is not None and built.experts_per_group_score is not None:
        routing = routing._replace(experts_per_group_score=wanted.experts_per_group_score)
    if built.score_function == 'sigmoid':
        routing = routing._replace(normalises=wanted.normalises)
    else:
        routing = routing._replace(has_bias=wanted.has_bias)
    return None if routing == built else routing


def scores(routing: Routing, logits: Tensor) -> Tensor:
    """Return every expert's score for every token, as [tokens, experts] in fp32 or better."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if routing.score_function == 'sigmoid':
        return logits.sigmoid()
    return logits.softmax(dim=-1)


def ranking(routing: Routing, config: Config, expert_scores: Tensor, bias: Tensor | None) -> Tensor:
    """Return the [tokens, experts] values of which each token chooses its largest."""
    values = expert_scores.detach()
    if bias is not None:
        values = values + bias
    if routing.experts_per_group_score is None:
        return values

    by_group = values.unflatten(-1, (config.moe_router_num_groups, -1))  # [tokens, groups, experts per group]
    group_scores = by_group.topk(routing.experts_per_group_score).values.sum(dim=-1)  # [tokens, groups]
    best_groups = group_scores.topk(config.moe_router_group_topk).indices
    penalties = torch.full_like(group_scores, -torch.inf).scatter(-1, best_groups, 0.0)
    return (by_group + penalties[..., None]).flatten(-2)


def weights(routing: Routing, config: Config, expert_scores: Tensor, is_chosen: Tensor) -> Tensor:
    """Return the [tokens, experts] weights of the experts' outputs, which are 0 where an expert is not chosen."""
    chosen_scores = expert_scores * is_chosen
    if routing.normalises:
        total = chosen_scores.sum(dim=-1, keepdim=True)
        chosen_scores = chosen_scores / total.clamp(min=1e-20)  # all sigmoid scores of a token can underflow
    factor: float = config.moe_router_topk_scaling_factor or 1.0
    return chosen_scores * factor
