"""Every flag of `megatron sft`, `pt` and `rlhf`, listed by what it does in a job.

The lists describe SFT, pre-training, DPO, KTO and reward modelling. Each flag is in exactly one list, which
tests/flags/test_ledger.py checks against upstream's argument classes. So add each flag of a new ms-swift release here.
effects.py builds warnings from NEEDS_A_NEWER_MEGATRON, FOR_GRPO_AND_GKD, NEVER_READ and IGNORED. docs/flags.md is
generated from KINDS.
"""

import itertools

# The formatter would put each of these several hundred names on a line of its own.
# fmt: off

# For each of these, a test changes the value and sees that the run changes. tests/flags/changes.py has the values.
WORKS = [
    # The model, the template and the task
    'model', 'torch_dtype', 'fp16', 'bf16', 'template', 'system', 'max_length', 'truncation_strategy',
    'use_chat_template', 'loss_scale', 'is_binary_loss_scale', 'add_non_thinking_prefix', 'disable_ignore_empty_think',
    'preserve_thinking', 'agent_template', 'new_special_tokens', 'rope_scaling', 'task_type', 'num_labels',
    'problem_type', 'mrl_dims', 'padding_free',
    # The data
    'dataset', 'val_dataset', 'split_dataset_ratio', 'data_seed', 'dataset_shuffle', 'val_dataset_shuffle', 'streaming',
    'columns', 'strict', 'packing', 'packing_length', 'packing_strategy', 'train_dataloader_shuffle', 'data_sharding',
    'group_by_length', 'seed',
    # Which weights are trained
    'tuner_type', 'freeze_parameters', 'freeze_parameters_regex', 'freeze_parameters_ratio', 'trainable_parameters',
    'trainable_parameters_regex', 'target_modules', 'target_regex', 'modules_to_save', 'lora_rank', 'lora_alpha',
    'lora_bias', 'adapters', 'freeze_llm', 'freeze_vit', 'freeze_aligner', 'vit_lr', 'aligner_lr',
    # DPO, KTO and reward models
    'rlhf_type', 'loss_type', 'beta', 'rpo_alpha', 'reference_free', 'label_smoothing', 'f_divergence_type',
    'desirable_weight', 'undesirable_weight', 'calculate_KL', 'center_rewards_coefficient', 'ref_model', 'ref_adapters',
    'mcore_ref_model', 'mcore_ref_adapter',
    # The steps and the loss
    'global_batch_size', 'train_iters', 'num_train_epochs', 'calculate_per_token_loss', 'enable_dft_loss',
    'enable_channel_loss',
    # The optimizer and its schedule
    'optimizer', 'lr', 'min_lr', 'lr_warmup_init', 'lr_decay_style', 'lr_decay_iters', 'lr_warmup_iters',
    'lr_warmup_fraction', 'lr_wsd_decay_style', 'lr_wsd_decay_iters', 'weight_decay', 'weight_decay_incr_style',
    'start_weight_decay', 'end_weight_decay', 'clip_grad', 'adam_beta1', 'adam_beta2', 'adam_eps', 'sgd_momentum',
    # MoE and MTP
    'moe_aux_loss_coeff', 'moe_z_loss_coeff', 'moe_router_load_balancing_type', 'moe_expert_capacity_factor',
    'moe_token_drop_policy', 'mtp_num_layers', 'mtp_loss_scaling_factor', 'mtp_decoder_input_detach',
    # Saving, resuming, evaluating and logging
    'save_steps', 'save_strategy', 'save_total_limit', 'no_save_optim', 'save_safetensors', 'merge_lora',
    'max_shard_size', 'create_checkpoint_symlink', 'mcore_model', 'mcore_adapter', 'finetune', 'no_load_optim',
    'eval_iters', 'eval_steps', 'logging_steps',
]

# This changes when the files are written, and not what they hold. See checkpoints/patch_background_saves.py.
WORKS_IN_THE_BACKGROUND = ['async_save']

# With PEFT 0.19 or newer, these work only with SWIFT_GUARD_LORA_FLAGS=apply. See checkpoints/patch_lora_flags.py.
WORKS_WITH_A_SETTING = [
    'lora_dropout', 'use_rslora',
]

# A test sees that ms-swift reads each of these in a real run, for Megatron or a library. The effect is not tested.
PASSED_ON = [
    # The model, the template and start-up
    'model_type', 'model_revision', 'local_repo_path', 'model_kwargs', 'max_model_len', 'language_model_only',
    'max_pixels', 'norm_bbox', 'padding_side', 'template_backend', 'response_prefix', 'enable_thinking',
    'external_plugins', 'custom_register_path', 'use_hf', 'hub_token', 'check_model', 'ddp_timeout', 'ddp_backend',
    'local_rank', 'load_args', 'load_data_args', 'skip_megatron_init', 'ignore_args_error',
    # The data and its loader
    'cached_dataset', 'cached_val_dataset', 'dataset_num_proc', 'load_from_cache_file', 'interleave_prob',
    'stopping_strategy', 'shuffle_buffer_size', 'download_mode', 'remove_unused_columns', 'disable_auto_column_mapping',
    'model_name', 'model_author', 'custom_dataset_info', 'packing_num_proc', 'lazy_tokenize', 'dataloader_num_workers',
    'dataloader_pin_memory', 'dataloader_persistent_workers', 'dataloader_prefetch_factor',
    'dataloader_multiprocessing_context',
    # Memory, kernels and precision
    'micro_batch_size', 'recompute_granularity', 'recompute_method', 'recompute_num_layers', 'recompute_modules',
    'masked_softmax_fusion', 'bias_dropout_fusion', 'bias_activation_fusion', 'cross_entropy_loss_fusion',
    'mlp_padding_free', 'linear_decoupled_in_proj', 'apply_query_key_layer_scaling', 'attention_softmax_in_fp32',
    'accumulate_allreduce_grads_in_fp32', 'megatron_extra_kwargs',
    # The optimizer, garbage collection and initialisation
    'optimizer_cpu_offload', 'optimizer_offload_fraction', 'use_precision_aware_optimizer', 'main_grads_dtype',
    'main_params_dtype', 'exp_avg_dtype', 'exp_avg_sq_dtype', 'use_distributed_optimizer', 'apply_wd_to_qk_layernorm',
    'lora_dtype', 'manual_gc', 'manual_gc_steps', 'manual_gc_eval', 'data_parallel_random_init',
    'perform_initialization', 'use_cpu_initialization',
    # Muon
    'muon_momentum', 'muon_split_qkv', 'muon_use_nesterov', 'muon_scale_mode', 'muon_fp32_matmul_prec',
    'muon_num_ns_steps', 'muon_tp_mode', 'muon_extra_scale_factor', 'muon_lr', 'muon_min_lr',
    # Parallelism and communication
    'tensor_model_parallel_size', 'pipeline_model_parallel_size', 'decoder_first_pipeline_num_layers',
    'decoder_last_pipeline_num_layers', 'account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split',
    'virtual_pipeline_model_parallel_size', 'microbatch_group_size_per_vp_stage', 'pipeline_model_parallel_layout',
    'overlap_p2p_comm', 'batch_p2p_comm', 'sequence_parallel', 'context_parallel_size', 'cp_comm_type',
    'expert_model_parallel_size', 'expert_tensor_parallel_size', 'overlap_grad_reduce', 'overlap_param_gather',
    'overlap_param_gather_with_optimizer_step', 'align_grad_reduce', 'align_param_gather',
    'data_parallel_sharding_strategy',
    # MoE, MTP and the vision tower
    'moe_router_dtype', 'moe_token_dispatcher_type', 'moe_grouped_gemm', 'moe_permute_fusion',
    'moe_shared_expert_overlap', 'moe_layer_recompute', 'moe_pad_expert_input_to_capacity', 'mtp_shared_weights',
    'vit_gradient_checkpointing', 'vit_gradient_checkpointing_kwargs', 'vit_attn_impl',
    # Saving, resuming and logging
    'output_dir', 'add_version', 'no_save_rng', 'no_load_rng', 'use_persistent_ckpt_worker',
    'save_missing_weights', 'dist_ckpt_save_pre_mcore_014', 'dist_ckpt_optim_fully_reshardable',
    'distrib_optim_fully_reshardable_mem_efficient', 'metric_for_best_model', 'greater_is_better', 'report_to',
    'tensorboard_dir', 'tensorboard_queue_size', 'callbacks',
]

# These are not tested, because each needs hardware, a library, a service or a model that the tests lack.
NEEDS_HARDWARE = [
    'attention_backend', 'apply_rope_fusion', 'gradient_accumulation_fusion', 'cross_entropy_fusion_impl',
    'te_rng_tracker', 'tp_comm_overlap', 'nccl_comm_warmup', 'cp_partition_mode', 'moe_enable_deepep',
    'use_megatron_fsdp', 'strict_fsdp_dtensor_load', 'fp8_format', 'fp8_recipe', 'fp8_param_gather',
    'fp8_amax_history_len', 'fp8_amax_compute_algo', 'fp4_format', 'fp4_recipe', 'fp4_param_gather',
    'enable_npu_model_patch', 'bridge_backend', 'use_ray', 'ray_exp_name', 'device_groups', 'wandb_project',
    'wandb_exp_name', 'swanlab_project', 'swanlab_exp_name', 'engram_tokenizer_map', 'dsa_indexer_loss_coeff',
    'dsa_indexer_use_sparse_loss', 'use_fused_mhc', 'tuner_backend',
]

# ms-swift passes these on if the installed megatron-core has a config field of that name, and otherwise drops them.
NEEDS_A_NEWER_MEGATRON = [
    'optimizer_cuda_graph', 'muon_coefficient_type', 'muon_scalar_optimizer', 'apply_dsa_kernel_fusion',
    'csa_dense_mode', 'mhc_recompute_layer_num',
]

# These are for the methods that generate responses while they train.
FOR_GRPO_AND_GKD = [
    'teacher_model', 'teacher_model_type', 'teacher_model_server', 'teacher_tag_key', 'teacher_kl_coef',
    '_teacher_use_disable_adapter', 'gkd_logits_topk', 'lmbda', 'seq_kd', 'offload_teacher_model', 'sft_alpha',
    'temperature', 'top_k', 'top_p', 'repetition_penalty', 'stop_words', 'generation_batch_size',
    'steps_per_generation', 'num_generations', 'num_generations_eval', 'max_completion_length',
    'importance_sampling_level', 'tau_pos', 'tau_neg', 'real_tau', 'fipo_decay_rate', 'fipo_clip_range',
    'fipo_clip_high_only', 'fipo_safety_threshold', 'epsilon', 'epsilon_high', 'delta', 'use_vllm', 'vllm_mode',
    'vllm_enable_prefix_caching', 'vllm_gpu_memory_utilization', 'vllm_tensor_parallel_size', 'vllm_max_model_len',
    'vllm_enforce_eager', 'vllm_limit_mm_per_prompt', 'vllm_disable_cascade_attn', 'vllm_max_num_seqs',
    'vllm_mm_processor_cache_gb', 'vllm_engine_kwargs', 'vllm_enable_lora', 'vllm_server_base_url', 'vllm_server_host',
    'vllm_server_port', 'vllm_server_timeout', 'vllm_server_group_port', 'vllm_server_pass_dataset', 'sleep_level',
    'offload_optimizer', 'offload_model', 'offload_bridge', 'reward_funcs', 'reward_weights',
    'cosine_min_len_value_wrong', 'cosine_max_len_value_wrong', 'cosine_min_len_value_correct',
    'cosine_max_len_value_correct', 'cosine_max_len', 'repetition_n_grams', 'repetition_max_penalty', 'soft_max_length',
    'soft_cache_length', 'dynamic_sample', 'max_resample_times', 'overlong_filter', 'scale_rewards',
    'advantage_estimator', 'kl_in_reward', 'wandb_log_unique_prompts', 'log_completions',
    'rollout_importance_sampling_mode', 'rollout_importance_sampling_threshold', 'log_rollout_offpolicy_metrics',
    'off_policy_sequence_mask_delta', 'log_entropy', 'top_entropy_quantile', 'router_replay_mode', 'async_generate',
    'multi_turn_scheduler', 'max_turns', 'completion_length_limit_scope', 'use_gym_env', 'gym_env',
    'structured_outputs_regex', 'sync_ref_model', 'num_iterations',
]

# ms-swift declares these for GRPO and GKD, but none of its Megatron code reads them.
NEVER_READ = [
    'reward_model', 'reward_model_plugin', 'ref_model_sync_steps', 'ref_model_mixup_alpha', 'move_model_batches',
    'teacher_model_revision',
]

# Megatron training always ignores these. Each key ends the warning "--FLAG has no effect here: ...".
IGNORED = {
    'Megatron does not train quantised models. For lower precision, see --fp8_format': [
        'quant_method', 'quant_bits', 'hqq_axis', 'bnb_4bit_compute_dtype', 'bnb_4bit_quant_type',
        'bnb_4bit_use_double_quant', 'bnb_4bit_quant_storage',
    ],
    'it is an option for inference': ['max_new_tokens', 'num_beams', 'stream', 'logprobs', 'top_logprobs'],
    "it applies only to transformers' models. Use --attention_backend, and --vit_attn_impl for a vision tower": [
        'attn_impl',
    ],
    "it applies only to transformers' models. See --moe_grouped_gemm": ['experts_impl'],
    "Megatron's parallel sizes decide which device holds each part of the model": ['device_map', 'max_memory'],
    "it applies only to transformers' models. See --perform_initialization": ['init_strategy'],
    'Megatron training always uses its own LoRA layers': ['use_swift_lora'],
    "it applies only to transformers' models. Use --context_parallel_size, or --sequence_parallel true": [
        'sequence_parallel_size',
    ],
    'it applies only to the decision task, which Megatron training does not support': [
        'decision_drop_instructions', 'decision_subsample_options', 'decision_state_as_text', 'decision_shuffle_fields',
    ],
    "ms-swift's trainer never calls a packing scheduler. To pack samples, use --packing true": [
        'sequence_packing_scheduler',
    ],
}

# fmt: on

# A heading in docs/flags.md -> the flags under it.
KINDS = {
    'Works: a test changes the flag, and the run changes': WORKS,
    'Works: the same files are saved in the background, with `background-saves` also safetensors': (
        WORKS_IN_THE_BACKGROUND
    ),
    'Works only with `SWIFT_GUARD_LORA_FLAGS=apply`, PEFT before 0.19 or mcore-bridge 1.8': WORKS_WITH_A_SETTING,
    'Passed on: ms-swift reads the flag for Megatron or a library, and its effect is not tested': PASSED_ON,
    'Not tested: needs hardware, a library, a service or a model that the tests lack': NEEDS_HARDWARE,
    'Passed on if the installed megatron-core supports the flag, and otherwise ignored': NEEDS_A_NEWER_MEGATRON,
    'For GRPO and GKD only': FOR_GRPO_AND_GKD,
    'Declared for GRPO and GKD, but never read': NEVER_READ,
    'Ignored': list(itertools.chain.from_iterable(IGNORED.values())),
}
