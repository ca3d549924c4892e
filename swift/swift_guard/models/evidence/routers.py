"""Compare the routing that a config.json describes with the routing that unpatched ms-swift builds from it."""

from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.unknown import Unknown
from swift_guard.models import routing
from swift_guard.models.described import HfConfig
from swift_guard.models.evidence import jobs, stated_config
from swift_guard.models.routing import Routing

_BIAS = 'e_score_correction_bias'
# The beginnings of the families that Megatron routes correctly with any config, so that none has to be read.
_ALWAYS_RIGHT = ('qwen', 'gpt_oss', 'llama4', 'olmoe')


class _Routers(NamedTuple):
    text: HfConfig
    wanted: Routing
    built: Routing


def _may_differ(job: JobFacts) -> bool:
    return jobs.uses_bridge(job) and not job.model.family.startswith(_ALWAYS_RIGHT) and job.model.is_moe


def _of_job(job: JobFacts) -> _Routers | None:
    """Return both routings, or None if the job trains no router that is known."""
    if job.is_export or not _may_differ(job):
        return None
    text = stated_config.of_job(job)
    wanted = routing.of_checkpoint(text)
    if wanted is None:
        return None

    # A missing score function is a wrong result of its own, so these values assume the right one.
    values = {
        'moe_router_score_function': wanted.score_function,
        'moe_router_enable_expert_bias': wanted.has_bias,
        'moe_router_topk': getattr(text, 'num_experts_per_tok', None) or getattr(text, 'moe_k', None) or 1,
        'moe_router_num_groups': getattr(text, 'n_group', None),
        'moe_router_group_topk': getattr(text, 'topk_group', None),
        'moe_router_pre_softmax': not wanted.normalises,
    }
    for key in values:
        if jobs.overrides(job, key) is not None:
            values[key] = jobs.overrides(job, key)
    return _Routers(text, wanted, routing.of_megatron(SimpleNamespace(**values)))


def ernie_bias(job: JobFacts) -> str | None:
    """Return the evidence that ERNIE-4.5's router bias is dropped."""
    if not jobs.has_model(job, 'ernie4_5_moe'):
        return None
    base = jobs.base_weights(job)
    if base and not any(name.endswith(_BIAS) for name in base.tensor_names):
        return None  # transformers then uses a bias of 0 too
    try:
        wanted = routing.of_checkpoint(stated_config.of_job(job))
    except Unknown:
        return 'The model is an ERNIE-4.5 MoE, and the published ones all have this bias.'
    if wanted is None:
        return None
    return f'The model is an ERNIE-4.5 MoE.{_saved_without_bias(job)}'


def score_function(job: JobFacts) -> str | None:
    """Return the evidence that the routers get softmax in place of sigmoid."""
    if not _may_differ(job):
        return None
    text = stated_config.of_job(job)
    if not routing.lacks_score_function(text):
        return None
    is_sigmoid = jobs.overrides(job, 'moe_router_score_function') == 'sigmoid'
    if is_sigmoid and jobs.overrides(job, 'moe_router_enable_expert_bias'):
        return None
    return f'The config of this {text.model_type} has no scoring_func.{_saved_without_bias(job)}'


def _saved_without_bias(job: JobFacts) -> str:
    """Return a further sentence if the saved model confirms that the bias was lost."""
    saved = job.outputs.model
    if saved and not any(name.endswith((_BIAS, 'expert_bias')) for name in saved.tensor_names):
        return f' {saved.path.name} has no router bias.'
    return ''


def groups(job: JobFacts) -> str | None:
    """Return the evidence that groups of experts are scored differently."""
    routers = _of_job(job)
    if routers is None or routers.wanted.experts_per_group_score == routers.built.experts_per_group_score:
        return None
    if routers.built.experts_per_group_score is None:  # --megatron_extra_kwargs has turned the groups off
        return None
    return (
        f'The model {routing.describe_groups(routers.wanted)}, and Megatron {routing.describe_groups(routers.built)}.'
    )


def normalisation(job: JobFacts) -> str | None:
    """Return the evidence that the experts' weights are normalised against the config."""
    routers = _of_job(job)
    if routers is None or routers.wanted.score_function != 'sigmoid' or routers.wanted.normalises:
        return None
    if not routers.built.normalises:
        return None
    return f'This {routers.text.model_type} has sigmoid scores, and its norm_topk_prob is false.'
