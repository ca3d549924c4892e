"""The wrong results of the patch `aux-loss`, each with its detector. aux_losses.py gives a live job's warnings."""

from types import SimpleNamespace
from typing import cast

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.training import aux_losses, model_traits
from swift_guard.upstream import Arguments

# mcore-bridge's default for these models is `seq_aux_loss`. For all others but one, it is `aux_loss`.
_BALANCED_PER_SEQUENCE = {
    'bailing_hybrid',
    'deepseek',
    'deepseek_v2',
    'deepseek_v3',
    'deepseek_v32',
    'deepseek_v4',
    'deepseek_v41',
    'dots1',
    'kimi_k2',
    'kimi_k25',
    'kimi_vl',
    'nemotron_h',
}
_ADVICE = 'Set `SWIFT_GUARD_AUX_LOSS=apply`. A coefficient that was tuned without that setting must be tuned again.'


def _result(when: str, consequence: str, releases: Versions | None = None, advice: str = _ADVICE) -> WrongResult:
    return WrongResult(
        topic=Topic.ROUTERS,
        when=when,
        consequence=consequence,
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice=advice,
        corrects="the strength of this job's auxiliary losses",
        only_with=(settings.AUX_LOSS, 'apply'),
        releases=releases,
    )


def losses_of(job: JobFacts) -> dict[str, float]:
    """Return the coefficient of each auxiliary loss that the job's routers add, by the name of the loss."""
    balancing = model_traits.megatron_option(job, 'moe_aux_loss_coeff')
    z_loss = model_traits.megatron_option(job, 'moe_z_loss_coeff')
    if not (balancing or z_loss) or job.is_export:
        return {}
    config = SimpleNamespace(
        num_moe_experts=job.model.is_moe,
        moe_router_load_balancing_type=_balancing_type(job),
        moe_aux_loss_coeff=balancing,
        moe_z_loss_coeff=z_loss,
    )
    return aux_losses.coefficients(config)


def _balancing_type(job: JobFacts) -> str | list[str]:
    named = model_traits.megatron_option(job, 'moe_router_load_balancing_type')
    if named:
        return named
    if job.model.family == 'glm5_next':
        return 'none'
    if job.model.family in _BALANCED_PER_SEQUENCE:
        return 'seq_aux_loss'
    return 'aux_loss'


def describe(losses: dict[str, float]) -> str:
    """Return the start of a sentence, such as "The routers add aux_loss (0.001)"."""
    return 'The routers add ' + ' and '.join(f'{name} ({coefficient:g})' for name, coefficient in losses.items())


def _divides_by_supervised_tokens(job: JobFacts) -> bool:
    flags = {name: job[name] for name in ('calculate_per_token_loss', 'task_type', 'rlhf_type')}
    return aux_losses.divides_by_supervised_tokens(cast(Arguments, SimpleNamespace(**flags)))


DIVIDED_BY_SHARDS = _result(
    '`--moe_aux_loss_coeff` or `--moe_z_loss_coeff` in SFT, pre-training or GKD, with TP or CP, unless '
    '`--calculate_per_token_loss` was false',
    'The auxiliary loss is divided by TP × CP.',
    aux_losses.COUNTS_ONE_SHARD,
)


def aux_loss_divided_by_shards(job: JobFacts) -> str | None:
    losses = losses_of(job)
    if not losses or job.tp * job.cp == 1 or not _divides_by_supervised_tokens(job):
        return None
    return f'{describe(losses)}, with a per-token loss, TP {job.tp} and CP {job.cp}.'


DIVIDED_BY_CP = _result(
    '`--moe_aux_loss_coeff` or `--moe_z_loss_coeff` with CP and `--calculate_per_token_loss false`, as in DPO',
    'The auxiliary loss is divided by the CP size.',
    aux_losses.AVERAGES_OVER_CP,
)


def aux_loss_divided_by_cp(job: JobFacts) -> str | None:
    losses = losses_of(job)
    if not losses or job.cp == 1 or job['calculate_per_token_loss']:
        return None
    return f'{describe(losses)}, with CP {job.cp} and without a per-token loss.'


GROWS_WITH_PROMPTS = _result(
    '`--moe_aux_loss_coeff` or `--moe_z_loss_coeff` in SFT or GKD, unless `--calculate_per_token_loss` was false',
    'The auxiliary loss is multiplied by the ratio of all tokens to supervised tokens.',
)


def aux_loss_grows_with_prompts(job: JobFacts) -> str | None:
    losses = losses_of(job)
    if not losses or not _divides_by_supervised_tokens(job) or job['loss_scale'] == 'all':
        return None
    return f'{describe(losses)}, with a per-token loss and with prompts that are not supervised.'


DIVIDED_BY_MICRO_BATCH = _result(
    "`seq_aux_loss`, which is DeepSeek's default, in SFT with `--padding_free false`",
    'The load-balancing loss is divided by the micro batch size.',
    aux_losses.COUNTS_ONE_ROW,
)


def seq_aux_loss_divided_by_micro_batch(job: JobFacts) -> str | None:
    size = job['micro_batch_size'] or 1
    if 'seq_aux_loss' not in losses_of(job) or size == 1:
        return None
    if not model_traits.is_padded(job) or not _divides_by_supervised_tokens(job):
        return None
    return f'The routers add seq_aux_loss, with a per-token loss and padded micro-batches of {size} samples.'


DIVIDED_BY_DP = _result(
    '`--moe_router_load_balancing_type global_aux_loss` with DP', 'The load-balancing loss is divided by the DP size.'
)


def global_aux_loss_divided_by_dp(job: JobFacts) -> str | None:
    if 'global_aux_loss' not in losses_of(job) or job.dp == 1:
        return None
    return f'The routers add global_aux_loss, with DP {job.dp}.'


COUNTS_PAD_TOKENS = _result(
    'A padding-free MoE job with an auxiliary loss, and with TP or CP',
    'The routers count the pad tokens that are added to split the batch. This matters little for long samples.',
    advice=f'{_ADVICE} The pad tokens still count with megatron-core 0.15, in Nemotron-H and in `qwen4_exp`.',
)


def aux_loss_counts_pad_tokens(job: JobFacts) -> str | None:
    losses = losses_of(job)
    if not losses or job.tp * job.cp == 1 or model_traits.is_padded(job):
        return None
    return f'{describe(losses)}, in padding-free batches with TP {job.tp} and CP {job.cp}.'


WEIGHTED_BY_SHARD = _result(
    '`--moe_z_loss_coeff` with TP or CP, `--padding_free false` and `--calculate_per_token_loss false`, as in DPO',
    "A token's weight in the z-loss depends on how much padding its shard has.",
    Versions('megatron-core', '0.16'),  # earlier routers take no padding mask
)


def z_loss_weighted_by_shard(job: JobFacts) -> str | None:
    if 'z_loss' not in losses_of(job) or job.tp * job.cp == 1:
        return None
    if not model_traits.is_padded(job) or job['calculate_per_token_loss']:
        return None
    return f'The routers add z_loss, in padded batches with TP {job.tp} and CP {job.cp}, without a per-token loss.'
