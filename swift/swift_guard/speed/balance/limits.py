"""Tell which jobs cannot be balanced, and in which jobs balancing changes more than the rounding.

Each reason completes the sentence "SWIFT_GUARD_BALANCE has no effect: ...".
"""

from types import SimpleNamespace

from swift_guard.upstream import Arguments, Config, Trainer, later_flag, mcore_bridge

# The DPO losses in which a pair's loss depends on the other pairs of its micro-batch.
_LOSSES_ACROSS_PAIRS = ('aot', 'aot_unpaired', 'bco_pair', 'sft')


def obstacle(args: Arguments | SimpleNamespace, config: Config) -> str | None:
    """Return why a job with these flags cannot be balanced, or None if it can."""
    if args.rlhf_type not in (None, 'dpo') or args.task_type != 'causal_lm':
        return 'balancing supports only SFT, pre-training and DPO of causal language models'
    if args.streaming:
        return 'with --streaming true, the lengths of the samples are not known in advance'
    if args.packing:
        return 'with --packing true, all micro-batches already have about the same length'
    if args.rlhf_type == 'dpo' and args.loss_type in _LOSSES_ACROSS_PAIRS:
        return f'--loss_type {args.loss_type} depends on which pairs share a micro-batch'
    if args.tp_comm_overlap:
        return '--tp_comm_overlap true needs all micro-batches to have the same size'
    if getattr(config, 'cuda_graph_impl', 'none') != 'none':
        return 'CUDA graphs need all micro-batches to have the same size'
    if args.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths:
        return 'variable_seq_lengths is off, so the pipeline needs all micro-batches to have the same size'
    return None


def model_obstacle(trainer: Trainer) -> str | None:
    """Return why this model cannot be balanced, or None if it can."""
    model = trainer.unwrapped_models[0]
    language_model = getattr(model, 'language_model', model)
    # The patch weights the MTP loss inside mcore-bridge's GPTModel, and knows no other class.
    if trainer.args.mtp_num_layers and not isinstance(language_model, mcore_bridge.model.GPTModel):
        return "this model's MTP loss cannot be weighted per sample"
    return None


def _has_auxiliary_loss(config: Config) -> bool:
    """Return whether the MoE router or the indexer of sparse attention adds a loss of its own."""
    if getattr(config, 'dsa_indexer_loss_coeff', None):
        return True
    if not config.num_moe_experts:
        return False
    coefficients = config.moe_aux_loss_coeff
    if not isinstance(coefficients, list):
        coefficients = [coefficients]
    return any(coefficients) or bool(config.moe_z_loss_coeff)


def features_that_change_results(args: Arguments, config: Config) -> list[str]:
    """List the job's features that use statistics or random numbers per micro-batch, and so depend on the split."""
    features = []
    if _has_auxiliary_loss(config):
        features.append('an auxiliary loss')
    if config.num_moe_experts and config.moe_expert_capacity_factor is not None:
        features.append('token dropping')
    if config.attention_dropout or config.hidden_dropout:
        features.append('dropout')
    if args.fp8_format or later_flag(args, 'fp4_format'):
        features.append('FP8 or FP4 scaling')
    return features
