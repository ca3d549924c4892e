"""What becomes of each of the Megatron commands' flags in SFT, pre-training, DPO, KTO and reward modelling."""

# fmt: off
WORKS = [
    'model', 'torch_dtype', 'fp16', 'bf16', 'template', 'system', 'max_length', 'truncation_strategy',
    'use_chat_template', 'loss_scale', 'is_binary_loss_scale', 'add_non_thinking_prefix', 'disable_ignore_empty_think',
    'preserve_thinking', 'agent_template', 'new_special_tokens', 'rope_scaling', 'task_type', 'num_labels',
    'problem_type', 'mrl_dims', 'padding_free', 'dataset', 'val_dataset', 'split_dataset_ratio', 'data_seed',
    'dataset_shuffle', 'val_dataset_shuffle', 'streaming', 'columns', 'strict', 'packing', 'packing_length',
    'packing_strategy', 'train_dataloader_shuffle', 'data_sharding', 'group_by_length', 'seed', 'tuner_type',
    'freeze_parameters', 'freeze_parameters_regex', 'freeze_parameters_ratio', 'trainable_parameters',
    'trainable_parameters_regex', 'target_modules', 'target_regex', 'modules_to_save', 'lora_rank', 'lora_alpha',
    'lora_bias', 'adapters', 'freeze_llm', 'freeze_vit', 'freeze_aligner', 'vit_lr', 'aligner_lr', 'rlhf_type',
    'loss_type', 'beta', 'rpo_alpha', 'reference_free', 'label_smoothing', 'f_divergence_type', 'desirable_weight',
    'undesirable_weight', 'calculate_KL', 'center_rewards_coefficient', 'ref_model', 'ref_adapters', 'mcore_ref_model',
    'mcore_ref_adapter', 'global_batch_size', 'train_iters', 'num_train_epochs', 'calculate_per_token_loss',
    'enable_dft_loss', 'enable_channel_loss', 'optimizer', 'lr', 'min_lr', 'lr_warmup_init', 'lr_decay_style',
    'lr_decay_iters', 'lr_warmup_iters', 'lr_warmup_fraction', 'lr_wsd_decay_style', 'lr_wsd_decay_iters',
    'weight_decay', 'weight_decay_incr_style', 'start_weight_decay', 'end_weight_decay', 'clip_grad', 'adam_beta1',
    'adam_beta2', 'adam_eps', 'sgd_momentum', 'moe_aux_loss_coeff', 'moe_z_loss_coeff',
    'moe_router_load_balancing_type', 'moe_expert_capacity_factor', 'moe_token_drop_policy', 'mtp_num_layers',
    'mtp_loss_scaling_factor', 'mtp_decoder_input_detach', 'save_steps', 'save_strategy', 'save_total_limit',
    'no_save_optim', 'save_safetensors', 'merge_lora', 'max_shard_size', 'create_checkpoint_symlink', 'mcore_model',
    'mcore_adapter', 'finetune', 'no_load_optim', 'eval_iters', 'eval_steps', 'logging_steps',
]
WORKS_WITH_A_SETTING = ['lora_dropout', 'use_rslora']
PASSED_ON = [
    'model_type', 'model_revision', 'local_repo_path', 'model_kwargs', 'max_model_len', 'language_model_only',
    'max_pixels', 'norm_bbox', 'padding_side', 'template_backend', 'response_prefix', 'enable_thinking',
    'external_plugins', 'custom_register_path', 'use_hf', 'hub_token', 'check_model', 'ddp_timeout', 'ddp_backend',
    'local_rank', 'load_args', 'load_data_args', 'skip_megatron_init', 'ignore_args_error', 'cached_dataset',
    'cached_val_dataset', 'dataset_num_proc', 'load_from_cache_file', 'interleave_prob', 'stopping_strategy',
    'shuffle_buffer_size', 'download_mode', 'remove_unused_columns', 'disable_auto_column_mapping', 'model_name',
    'model_author', 'custom_dataset_info', 'packing_num_proc', 'lazy_tokenize', 'dataloader_num_workers',
    'dataloader_pin_memory', 'dataloader_persistent_workers', 'dataloader_prefetch_factor',
    'dataloader_multiprocessing_context', 'micro_batch_size', 'recompute_granularity', 'recompute_method',
    'recompute_num_layers', 'recompute_modules', 'masked_softmax_fusion', 'bias_dropout_fusion',
    'bias_activation_fusion', 'cross_entropy_loss_fusion', 'mlp_padding_free', 'linear_decoupled_in_proj',
    'apply_query_key_layer_scaling', 'attention_softmax_in_fp32', 'accumulate_allreduce_grads_in_fp32',
    'megatron_extra_kwargs', 'optimizer_cpu_offload', 'optimizer_offload_fraction', 'use_precision_aware_optimizer',
    'main_grads_dtype', 'main_params_dtype', 'exp_avg_dtype', 'exp_avg_sq_dtype', 'use_distributed_optimizer',
    'apply_wd_to_qk_layernorm', 'lora_dtype', 'manual_gc', 'manual_gc_steps', 'manual_gc_eval',
    'data_parallel_random_init', 'perform_initialization', 'use_cpu_initialization', 'muon_momentum', 'muon_split_qkv',
    'muon_use_nesterov', 'muon_scale_mode', 'muon_fp32_matmul_prec', 'muon_num_ns_steps', 'muon_tp_mode',
    'muon_extra_scale_factor', 'muon_lr', 'muon_min_lr', 'tensor_model_parallel_size', 'pipeline_model_parallel_size',
    'decoder_first_pipeline_num_layers', 'decoder_last_pipeline_num_layers', 'account_for_embedding_in_pipeline_split',
    'account_for_loss_in_pipeline_split', 'virtual_pipeline_model_parallel_size', 'microbatch_group_size_per_vp_stage',
    'pipeline_model_parallel_layout', 'overlap_p2p_comm', 'batch_p2p_comm', 'sequence_parallel',
    'context_parallel_size', 'cp_comm_type', 'expert_model_parallel_size', 'expert_tensor_parallel_size',
    'overlap_grad_reduce', 'overlap_param_gather', 'overlap_param_gather_with_optimizer_step', 'align_grad_reduce',
    'align_param_gather', 'data_parallel_sharding_strategy', 'moe_router_dtype', 'moe_token_dispatcher_type',
    'moe_grouped_gemm', 'moe_permute_fusion', 'moe_shared_expert_overlap', 'moe_layer_recompute',
    'moe_pad_expert_input_to_capacity', 'mtp_shared_weights', 'vit_gradient_checkpointing',
    'vit_gradient_checkpointing_kwargs', 'vit_attn_impl', 'output_dir', 'add_version', 'no_save_rng', 'no_load_rng',
    'async_save', 'use_persistent_ckpt_worker', 'save_missing_weights', 'dist_ckpt_save_pre_mcore_014',
    'dist_ckpt_optim_fully_reshardable', 'distrib_optim_fully_reshardable_mem_efficient', 'metric_for_best_model',
    'greater_is_better', 'report_to', 'tensorboard_dir', 'tensorboard_queue_size', 'callbacks',
]
NEEDS_HARDWARE = [
    'attention_backend', 'apply_rope_fusion', 'gradient_accumulation_fusion', 'cross_entropy_fusion_impl',
    'te_rng_tracker', 'tp_comm_overlap', 'nccl_comm_warmup', 'cp_partition_mode', 'moe_enable_deepep',
    'use_megatron_fsdp', 'strict_fsdp_dtensor_load', 'fp8_format', 'fp8_recipe', 'fp8_param_gather',
    'fp8_amax_history_len', 'fp8_amax_compute_algo', 'fp4_format', 'fp4_recipe', 'fp4_param_gather',
    'enable_npu_model_patch', 'bridge_backend', 'use_ray', 'ray_exp_name', 'device_groups', 'wandb_project',
    'wandb_exp_name', 'swanlab_project', 'swanlab_exp_name', 'engram_tokenizer_map', 'dsa_indexer_loss_coeff',
    'dsa_indexer_use_sparse_loss', 'use_fused_mhc', 'tuner_backend',
]
NEEDS_A_NEWER_MEGATRON = [
    'optimizer_cuda_graph', 'muon_coefficient_type', 'muon_scalar_optimizer', 'apply_dsa_kernel_fusion',
    'csa_dense_mode', 'mhc_recompute_layer_num',
]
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
NEVER_READ = [
    'reward_model', 'reward_model_plugin', 'ref_model_sync_steps', 'ref_model_mixup_alpha', 'move_model_batches',
    'teacher_model_revision',
]
# The reason that a warning gives -> the flags that are ignored for that reason.
IGNORED = {
    'Megatron trains unquantised weights. See --fp8_format': [
        'quant_method', 'quant_bits', 'hqq_axis', 'bnb_4bit_compute_dtype', 'bnb_4bit_quant_type',
        'bnb_4bit_use_double_quant', 'bnb_4bit_quant_storage',
    ],
    'nothing is generated': ['max_new_tokens', 'num_beams', 'stream', 'logprobs', 'top_logprobs'],
    "it is for transformers' models. Use --attention_backend, and --vit_attn_impl for a vision tower": ['attn_impl'],
    "it is for transformers' models. See --moe_grouped_gemm": ['experts_impl'],
    'Megatron places the model by its parallel sizes': ['device_map', 'max_memory'],
    "it is for transformers' models. See --perform_initialization": ['init_strategy'],
    'Megatron has LoRA layers of its own': ['use_swift_lora'],
    'use --context_parallel_size, or --sequence_parallel true': ['sequence_parallel_size'],
    'Megatron has no decision task': [
        'decision_drop_instructions', 'decision_subsample_options', 'decision_state_as_text', 'decision_shuffle_fields',
    ],
    "ms-swift's trainer calls no scheduler. See --packing": ['sequence_packing_scheduler'],
}
# fmt: on

KINDS = {
    'Works: a test changes it, and the run changes': WORKS,
    'Works only with `SWIFT_GUARD_LORA_FLAGS=apply`, unless PEFT is older than 0.19': WORKS_WITH_A_SETTING,
    'Passed on: a real run reads it, for Megatron or a library': PASSED_ON,
    'Needs hardware, a library, a service or a model that the tests lack': NEEDS_HARDWARE,
    'Passed on to a megatron-core that has it, and otherwise ignored': NEEDS_A_NEWER_MEGATRON,
    'For GRPO and GKD only': FOR_GRPO_AND_GKD,
    'Declared for GRPO and GKD, but never read': NEVER_READ,
    'Ignored': [flag for flags in IGNORED.values() for flag in flags],
}
