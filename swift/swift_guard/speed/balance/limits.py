"""Where balancing cannot apply, and where its results differ from stock's."""

from types import SimpleNamespace

from swift_guard.upstream import Arguments, Config, Trainer, later_flag, mcore_bridge

_ACROSS_PAIRS = ('aot', 'aot_unpaired', 'bco_pair', 'sft')


def obstacle(args: Arguments | SimpleNamespace, config: Config) -> str | None:
    reasons = {
        'it is implemented for SFT, pre-training and DPO': args.rlhf_type not in (None, 'dpo')
        or args.task_type != 'causal_lm',
        'streamed rows have no stored lengths': args.streaming,
        'packs are even already': args.packing,
        f'--loss_type {args.loss_type} depends on which pairs share a micro-batch': args.rlhf_type == 'dpo'
        and args.loss_type in _ACROSS_PAIRS,
        '--tp_comm_overlap true needs micro-batches of one size': args.tp_comm_overlap,
        'captured device graphs need micro-batches of one size': getattr(config, 'cuda_graph_impl', 'none') != 'none',
        'this pipeline sends tensors of one size': args.pipeline_model_parallel_size > 1
        and not config.variable_seq_lengths,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def of_the_model(trainer: Trainer) -> str | None:
    model = getattr(trainer.unwrapped_models[0], 'language_model', trainer.unwrapped_models[0])
    if trainer.args.mtp_num_layers and not isinstance(model, mcore_bridge.model.GPTModel):
        return "this model's MTP loss cannot be weighed by row"
    return None


def inexact(args: Arguments, config: Config) -> list[str]:
    """What is computed over a micro-batch as a whole, or drawn for it."""
    coefficients = config.moe_aux_loss_coeff
    auxiliary = any(coefficients) if isinstance(coefficients, list) else coefficients
    causes = {
        'an auxiliary loss': (config.num_moe_experts and (auxiliary or config.moe_z_loss_coeff))
        or getattr(config, 'dsa_indexer_loss_coeff', None),
        'token dropping': config.num_moe_experts and config.moe_expert_capacity_factor is not None,
        'dropout': config.attention_dropout or config.hidden_dropout,
        'FP8 or FP4 scaling': args.fp8_format or later_flag(args, 'fp4_format'),
    }
    return [cause for cause, holds in causes.items() if holds]
