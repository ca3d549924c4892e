"""The rules that say when a flag has no effect on a job, and why.

The `ignored-flags` patch and `swift-guard plan` turn the rules into warnings, and docs/flags.md is generated from them.
"""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from swift_guard.flags import ledger
from swift_guard.upstream import ROLLOUT_METHODS, mcore, mcore_bridge


class Rule(NamedTuple):
    """One reason for which some flags have no effect."""

    flags: list[str]
    # The end of the warning "--FLAG has no effect here: ...", without its full stop.
    why: str
    # Says whether the reason holds for a job. It gets the job's arguments, after upstream has completed them.
    when: Callable[[Any], object]


def _always(args: Any) -> bool:
    return True


def _megatron_lacks(flag: str) -> Callable[[Any], bool]:
    """Return a condition that holds if neither the model's config nor the optimizer's config has this field."""

    def condition(args: Any) -> bool:
        model_meta = getattr(args, 'megatron_model_meta', None)
        model_config = getattr(model_meta, 'config_cls', mcore_bridge.ModelConfig)
        fields = dataclasses.fields(model_config) + dataclasses.fields(mcore.optimizer.OptimizerConfig)
        return all(field.name != flag for field in fields)

    return condition


_LOSSES_WITH_LABEL_SMOOTHING = ('sigmoid', 'robust', 'exo_pair', 'aot', 'aot_unpaired')

# The flags that have no effect in some jobs. If several rules hold for a flag, the first rule gives the warning.
CONDITIONS = [
    # The training method and its loss
    Rule(
        flags=['rpo_alpha', 'reference_free', 'f_divergence_type', 'label_smoothing'],
        why='it applies only to DPO',
        when=lambda args: args.rlhf_type != 'dpo',
    ),
    Rule(
        flags=['label_smoothing'],
        why='the chosen --loss_type has no label smoothing',
        when=lambda args: args.loss_type not in _LOSSES_WITH_LABEL_SMOOTHING,
    ),
    Rule(
        flags=['desirable_weight', 'undesirable_weight', 'calculate_KL'],
        why='it applies only to KTO',
        when=lambda args: args.rlhf_type != 'kto',
    ),
    Rule(
        flags=['center_rewards_coefficient'],
        why='it applies only to reward models',
        when=lambda args: args.rlhf_type != 'rm',
    ),
    Rule(
        flags=['beta', 'ref_model', 'ref_adapters', 'mcore_ref_model', 'mcore_ref_adapter'],
        why='it applies only to methods with a reference model, such as DPO and KTO',
        when=lambda args: args.rlhf_type not in ('dpo', 'kto'),
    ),
    Rule(
        flags=['ref_model'],
        why='with LoRA, the reference model is the base model. Use --ref_adapters, or --tuner_type full',
        when=lambda args: (
            args.tuner_type != 'full' and os.path.realpath(args.ref_model) != os.path.realpath(args.model)
        ),
    ),
    Rule(
        flags=['loss_type'],
        why='only DPO, KTO, embedding models and rerankers have a choice of loss',
        when=lambda args: args.rlhf_type not in ('dpo', 'kto') and args.task_type in ('causal_lm', 'seq_cls'),
    ),
    Rule(
        flags=['enable_dft_loss', 'enable_channel_loss', 'is_binary_loss_scale'],
        why='it applies only to SFT and pre-training',
        when=lambda args: args.rlhf_type or args.task_type != 'causal_lm',
    ),
    Rule(
        flags=['num_labels', 'problem_type'],
        why='it applies only to --task_type seq_cls',
        when=lambda args: args.task_type != 'seq_cls',
    ),
    Rule(
        flags=['mrl_dims'],
        why='it applies only to --task_type embedding',
        when=lambda args: args.task_type != 'embedding',
    ),
    # Which weights are trained
    Rule(
        flags=[
            'target_modules',
            'target_regex',
            'modules_to_save',
            'lora_rank',
            'lora_alpha',
            'lora_dropout',
            'lora_bias',
            'lora_dtype',
            'use_rslora',
        ],
        why='it applies only to LoRA, and this job is a full fine-tune. To train with LoRA, add --tuner_type lora',
        when=lambda args: args.tuner_type == 'full',
    ),
    Rule(
        flags=[
            'freeze_parameters',
            'freeze_parameters_regex',
            'freeze_parameters_ratio',
            'trainable_parameters',
            'trainable_parameters_regex',
        ],
        why='it applies only to --tuner_type full. With LoRA, use --target_modules and --modules_to_save',
        when=lambda args: args.tuner_type != 'full',
    ),
    Rule(flags=['target_modules'], why='--target_regex overrides it', when=lambda args: args.target_regex),
    # The model
    Rule(
        flags=['freeze_llm', 'freeze_vit', 'freeze_aligner', 'max_pixels'],
        why='it applies only to multimodal models',
        when=lambda args: not args.is_multimodal,
    ),
    Rule(
        flags=[
            'moe_aux_loss_coeff',
            'moe_z_loss_coeff',
            'moe_router_load_balancing_type',
            'moe_expert_capacity_factor',
        ],
        why='it applies only to MoE models',
        when=lambda args: not args.model_info.is_moe_model,
    ),
    Rule(
        flags=['moe_token_drop_policy'],
        why='it needs --moe_expert_capacity_factor',
        when=lambda args: not args.moe_expert_capacity_factor,
    ),
    Rule(
        flags=['mtp_loss_scaling_factor', 'mtp_decoder_input_detach'],
        why='it needs --mtp_num_layers',
        when=lambda args: not args.mtp_num_layers,
    ),
    # The steps and the data
    Rule(
        flags=['train_iters'],
        why='--num_train_epochs overrides it',
        when=lambda args: args.num_train_epochs and not args.streaming,
    ),
    Rule(
        flags=['save_steps', 'eval_steps'],
        why='--save_strategy epoch overrides it',
        when=lambda args: args.save_strategy == 'epoch',
    ),
    Rule(flags=['split_dataset_ratio'], why='--val_dataset overrides it', when=lambda args: args.val_dataset),
    Rule(
        flags=['packing_length', 'packing_strategy'], why='it needs --packing true', when=lambda args: not args.packing
    ),
    Rule(
        flags=['padding_free'], why='--packing true always makes batches padding-free', when=lambda args: args.packing
    ),
    Rule(
        flags=['group_by_length', 'data_sharding'],
        why='with --streaming true, the samples come in the order of the stream',
        when=lambda args: args.streaming,
    ),
    Rule(flags=['shuffle_buffer_size'], why='it needs --streaming true', when=lambda args: not args.streaming),
    # The optimizer and its schedule
    Rule(
        flags=['lr_warmup_iters'],
        why='--lr_warmup_fraction overrides it',
        when=lambda args: args.lr_warmup_fraction is not None,
    ),
    Rule(
        flags=['lr_wsd_decay_style', 'lr_wsd_decay_iters'],
        why='it needs --lr_decay_style WSD',
        when=lambda args: args.lr_decay_style != 'WSD',
    ),
    Rule(
        flags=['weight_decay'],
        why='--start_weight_decay and --end_weight_decay override it, unless --weight_decay_incr_style is constant',
        when=lambda args: args.weight_decay_incr_style != 'constant',
    ),
    Rule(
        flags=['adam_beta1', 'adam_beta2', 'adam_eps'],
        why='it does not apply to --optimizer sgd',
        when=lambda args: args.optimizer == 'sgd',
    ),
    Rule(flags=['sgd_momentum'], why='it needs --optimizer sgd', when=lambda args: args.optimizer != 'sgd'),
    Rule(
        flags=[
            'muon_momentum',
            'muon_split_qkv',
            'muon_use_nesterov',
            'muon_scale_mode',
            'muon_num_ns_steps',
            'muon_extra_scale_factor',
        ],
        why='it needs --optimizer muon',
        when=lambda args: 'muon' not in args.optimizer,
    ),
    # Memory, saving and precision
    Rule(
        flags=['optimizer_offload_fraction'],
        why='it needs --optimizer_cpu_offload true',
        when=lambda args: not args.optimizer_cpu_offload,
    ),
    Rule(
        flags=['manual_gc_steps', 'manual_gc_eval'],
        why='it needs --manual_gc true',
        when=lambda args: not args.manual_gc,
    ),
    Rule(
        flags=['merge_lora'],
        why='it needs --save_safetensors true',
        when=lambda args: args.merge_lora and not args.save_safetensors,
    ),
    Rule(
        flags=['fp8_recipe', 'fp8_amax_history_len', 'fp8_amax_compute_algo'],
        why='it needs --fp8_format',
        when=lambda args: not args.fp8_format,
    ),
    Rule(
        flags=['offload_model', 'offload_optimizer'],
        why='it frees memory only for the rollouts of GRPO and GKD. To save device memory, use '
        '--optimizer_cpu_offload true',
        when=_always,  # `warnings` does not use CONDITIONS for GRPO and GKD
    ),
]

_ONLY_FOR_GRPO_AND_GKD = Rule(ledger.FOR_GRPO_AND_GKD, 'it applies only to GRPO and GKD', _always)


def _rules_for_every_method() -> list[Rule]:
    """Return the rules that follow from the lists in ledger.py."""
    rules = [Rule(flags, why, _always) for why, flags in ledger.IGNORED.items()]
    for flag in ledger.NEEDS_A_NEWER_MEGATRON:
        rules.append(Rule([flag], 'it needs a newer megatron-core than the installed one', _megatron_lacks(flag)))
    rules.append(Rule(ledger.NEVER_READ, "ms-swift's Megatron trainers never read it", _always))
    return rules


# The flags that have no effect, whatever the training method is.
IGNORED_BY_ALL = _rules_for_every_method()


def warnings(changed: Collection[str], args: Any) -> Iterator[str]:
    """Yield one warning for each flag in `changed` that has no effect on the job.

    `changed` has the flags whose value is not their default. For GRPO and GKD, only IGNORED_BY_ALL is checked.
    """
    rules = list(IGNORED_BY_ALL)
    if args.rlhf_type not in ROLLOUT_METHODS:
        rules += [*CONDITIONS, _ONLY_FOR_GRPO_AND_GKD]
    for flag in sorted(changed):
        for rule in rules:
            if flag in rule.flags and rule.when(args):
                yield f'--{flag} has no effect here: {rule.why}.'
                break
