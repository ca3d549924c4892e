"""Which of the flags that a job sets have no effect on it, and why."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from swift_guard.flags import ledger
from swift_guard.upstream import ROLLOUT_METHODS, mcore, mcore_bridge


class Rule(NamedTuple):
    flags: list[str]
    why: str
    idle: Callable[[Any], object]  # given the job's arguments, as upstream has completed them


def _megatron_lacks(flag: str) -> Callable[[Any], bool]:
    def lacks(args: Any) -> bool:
        own = getattr(getattr(args, 'megatron_model_meta', None), 'config_cls', mcore_bridge.ModelConfig)
        configs = (own, mcore.optimizer.OptimizerConfig)
        return all(field.name != flag for config in configs for field in dataclasses.fields(config))

    return lacks


_MOE = ['moe_aux_loss_coeff', 'moe_z_loss_coeff', 'moe_router_load_balancing_type', 'moe_expert_capacity_factor']
_MUON = [
    'muon_momentum',
    'muon_split_qkv',
    'muon_use_nesterov',
    'muon_scale_mode',
    'muon_num_ns_steps',
    'muon_extra_scale_factor',
]
_SMOOTHED = ('sigmoid', 'robust', 'exo_pair', 'aot', 'aot_unpaired')
CONDITIONS = [
    Rule(
        ['rpo_alpha', 'reference_free', 'f_divergence_type', 'label_smoothing'],
        'it is for DPO',
        lambda a: a.rlhf_type != 'dpo',
    ),
    Rule(['label_smoothing'], 'this --loss_type has no smoothing', lambda a: a.loss_type not in _SMOOTHED),
    Rule(['desirable_weight', 'undesirable_weight', 'calculate_KL'], 'it is for KTO', lambda a: a.rlhf_type != 'kto'),
    Rule(['center_rewards_coefficient'], 'it is for reward models', lambda a: a.rlhf_type != 'rm'),
    Rule(
        ['beta', 'ref_model', 'ref_adapters', 'mcore_ref_model', 'mcore_ref_adapter'],
        'only DPO and KTO have a reference',
        lambda a: a.rlhf_type not in ('dpo', 'kto'),
    ),
    Rule(
        ['ref_model'],
        'with LoRA the reference is the base model. Use --ref_adapters, or --tuner_type full',
        lambda a: a.tuner_type != 'full' and os.path.realpath(a.ref_model) != os.path.realpath(a.model),
    ),
    Rule(
        ['loss_type'],
        'only DPO, KTO, embeddings and rerankers have a choice of loss',
        lambda a: a.rlhf_type not in ('dpo', 'kto') and a.task_type in ('causal_lm', 'seq_cls'),
    ),
    Rule(
        ['enable_dft_loss', 'enable_channel_loss', 'is_binary_loss_scale'],
        'it is for SFT and pre-training',
        lambda a: a.rlhf_type or a.task_type != 'causal_lm',
    ),
    Rule(['num_labels', 'problem_type'], 'it is for --task_type seq_cls', lambda a: a.task_type != 'seq_cls'),
    Rule(['mrl_dims'], 'it is for --task_type embedding', lambda a: a.task_type != 'embedding'),
    Rule(
        [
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
        'every weight is trained. For LoRA, add --tuner_type lora',
        lambda a: a.tuner_type == 'full',
    ),
    Rule(
        [
            'freeze_parameters',
            'freeze_parameters_regex',
            'freeze_parameters_ratio',
            'trainable_parameters',
            'trainable_parameters_regex',
        ],
        'with LoRA, use --target_modules and --modules_to_save',
        lambda a: a.tuner_type != 'full',
    ),
    Rule(['target_modules'], '--target_regex replaces it', lambda a: a.target_regex),
    Rule(
        ['freeze_llm', 'freeze_vit', 'freeze_aligner', 'max_pixels'],
        'this model reads only text',
        lambda a: not a.is_multimodal,
    ),
    Rule(_MOE, 'this model has no experts', lambda a: not a.model_info.is_moe_model),
    Rule(
        ['moe_token_drop_policy'], 'it needs --moe_expert_capacity_factor', lambda a: not a.moe_expert_capacity_factor
    ),
    Rule(
        ['mtp_loss_scaling_factor', 'mtp_decoder_input_detach'],
        'it needs --mtp_num_layers',
        lambda a: not a.mtp_num_layers,
    ),
    Rule(['train_iters'], '--num_train_epochs replaces it', lambda a: a.num_train_epochs and not a.streaming),
    Rule(['save_steps', 'eval_steps'], '--save_strategy epoch replaces it', lambda a: a.save_strategy == 'epoch'),
    Rule(['split_dataset_ratio'], '--val_dataset replaces it', lambda a: a.val_dataset),
    Rule(['packing_length', 'packing_strategy'], 'it needs --packing true', lambda a: not a.packing),
    Rule(['padding_free'], '--packing true needs batches without padding', lambda a: a.packing),
    Rule(['group_by_length', 'data_sharding'], 'a stream is read in its own order', lambda a: a.streaming),
    Rule(['shuffle_buffer_size'], 'it is for --streaming true', lambda a: not a.streaming),
    Rule(['lr_warmup_iters'], '--lr_warmup_fraction replaces it', lambda a: a.lr_warmup_fraction is not None),
    Rule(
        ['lr_wsd_decay_style', 'lr_wsd_decay_iters'],
        'it is for --lr_decay_style WSD',
        lambda a: a.lr_decay_style != 'WSD',
    ),
    Rule(['weight_decay'], '--start_weight_decay replaces it', lambda a: a.weight_decay_incr_style != 'constant'),
    Rule(['adam_beta1', 'adam_beta2', 'adam_eps'], 'the optimizer is SGD', lambda a: a.optimizer == 'sgd'),
    Rule(['sgd_momentum'], 'it is for --optimizer sgd', lambda a: a.optimizer != 'sgd'),
    Rule(_MUON, 'it is for --optimizer muon', lambda a: 'muon' not in a.optimizer),
    Rule(
        ['optimizer_offload_fraction'], 'it needs --optimizer_cpu_offload true', lambda a: not a.optimizer_cpu_offload
    ),
    Rule(['manual_gc_steps', 'manual_gc_eval'], 'it needs --manual_gc true', lambda a: not a.manual_gc),
    Rule(['merge_lora'], 'only safetensors are merged', lambda a: a.merge_lora and not a.save_safetensors),
    Rule(
        ['fp8_recipe', 'fp8_amax_history_len', 'fp8_amax_compute_algo'],
        'it needs --fp8_format',
        lambda a: not a.fp8_format,
    ),
    Rule(
        ['offload_model', 'offload_optimizer'],
        'it frees memory for the rollouts of GRPO and GKD. To save device memory, use --optimizer_cpu_offload true',
        lambda a: True,
    ),
]
_ROLLOUTS = Rule(ledger.FOR_GRPO_AND_GKD, 'it is for GRPO and GKD', lambda a: True)
IGNORED_BY_ALL = [
    *(Rule(flags, why, lambda a: True) for why, flags in ledger.IGNORED.items()),
    *(Rule([flag], 'this megatron-core lacks it', _megatron_lacks(flag)) for flag in ledger.NEEDS_A_NEWER_MEGATRON),
    Rule(ledger.NEVER_READ, "Megatron's trainers never read it", lambda a: True),
]


def warnings(changed: Collection[str], args: Any) -> Iterator[str]:
    """`changed` are the flags that the command sets to other than their default."""
    rules = IGNORED_BY_ALL + ([] if args.rlhf_type in ROLLOUT_METHODS else [*CONDITIONS, _ROLLOUTS])
    for flag in sorted(changed):
        if rule := next((rule for rule in rules if flag in rule.flags and rule.idle(args)), None):
            yield f'--{flag} has no effect here: {rule.why}.'
