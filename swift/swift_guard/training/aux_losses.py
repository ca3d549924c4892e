"""Find a MoE job's auxiliary losses, and say how their strength depends on the layout.

The auxiliary losses are the routers' load-balancing losses and their z-loss. The `aux-loss` patch and
`swift-guard plan` both show the warnings of this module.
"""

from typing import Any

from swift_guard import settings
from swift_guard.patching import Versions
from swift_guard.upstream import Arguments, Config

_BALANCING_LOSSES = ('aux_loss', 'seq_aux_loss', 'global_aux_loss')

# With a per-token loss, these releases multiply an auxiliary loss by the token count of one shard only.
COUNTS_ONE_SHARD = Versions('megatron-core', below='0.19')
# In a padded batch, these releases multiply `seq_aux_loss` by the token count of one row only.
COUNTS_ONE_ROW = Versions('megatron-core', '0.16', '0.19')
# Without a per-token loss, these releases average an auxiliary loss over the context-parallel ranks.
AVERAGES_OVER_CP = Versions('megatron-core', below='0.16')


def is_fix_requested() -> bool:
    return settings.AUX_LOSS.get() == 'apply'


def coefficients(config: Config) -> dict[str, float]:
    """Return the coefficient of each auxiliary loss that the model's routers add, by the name of the loss."""
    if not config.num_moe_experts:
        return {}
    names = _as_list(config.moe_router_load_balancing_type)
    found = {}
    for name, coefficient in zip(names, _as_list(config.moe_aux_loss_coeff), strict=False):
        if name in _BALANCING_LOSSES and coefficient:
            found[name] = coefficient
    if config.moe_z_loss_coeff:
        found['z_loss'] = config.moe_z_loss_coeff
    return found


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def divides_by_supervised_tokens(args: Arguments) -> bool:
    """Return whether Megatron divides this job's summed gradient by the step's number of supervised tokens."""
    return bool(args.calculate_per_token_loss) and args.task_type == 'causal_lm' and args.rlhf_type in (None, 'gkd')


def warnings(args: Arguments, config: Config) -> list[str]:
    """Return one warning for each auxiliary loss whose strength in this job differs from its coefficient."""
    if is_fix_requested():
        return []
    found = []
    for name, coefficient in coefficients(config).items():
        effects = _describe_effects(name, args)
        if not effects:
            continue
        flag = '--moe_z_loss_coeff' if name == 'z_loss' else '--moe_aux_loss_coeff'
        found.append(
            f"{flag} {coefficient:g} is not the true strength of the routers' {name} in this job. Megatron {effects}. "
            f'Set {settings.AUX_LOSS.name}=apply to get the stated strength in every layout. That changes the training '
            'results, so a coefficient that was tuned without the setting must be tuned again.'
        )
    return found


def _describe_effects(name: str, args: Arguments) -> str:
    """Say what Megatron multiplies or divides one auxiliary loss by. Return an empty string if by nothing."""
    effects = []
    divisor = 1
    causes = []
    for cause, size in _divisors(name, args).items():
        if size > 1:
            divisor *= size
            causes.append(f'{cause} {size}')
    if causes:
        effects.append(f'divides that loss by {divisor} ({" x ".join(causes)})')

    # With `--loss_scale all`, as in pre-training, nearly every token is supervised.
    if divides_by_supervised_tokens(args) and args.loss_scale != 'all':
        effects.append("multiplies that loss by the ratio of each step's tokens to its supervised tokens")
    return ', and '.join(effects)


def _divisors(name: str, args: Arguments) -> dict[str, int]:
    """Return the sizes that one auxiliary loss is wrongly divided by, each under its name."""
    divisors = {}
    if not args.calculate_per_token_loss:
        if AVERAGES_OVER_CP.match():
            divisors['CP'] = args.context_parallel_size
    elif COUNTS_ONE_SHARD.match():
        divisors['TP'] = args.tensor_model_parallel_size
        divisors['CP'] = args.context_parallel_size
        if name == 'seq_aux_loss' and not args.padding_free and COUNTS_ONE_ROW.match():
            divisors['micro batch size'] = args.micro_batch_size
    if name == 'global_aux_loss':
        divisors['DP'] = args.data_parallel_size
    return divisors
