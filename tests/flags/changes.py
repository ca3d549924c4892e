"""The values with which test_ledger.py tries each flag.

CHANGES maps the name of a job to pairs. In each pair, the first dictionary has flags that the job needs beforehand. The
second has the flags to try, one at a time, each with a value that must change the run. A value in braces, such as
'{lora}', stands for a file or a folder that the test makes.
"""

from tests.harness.training import BF16, RESUMABLE

LORA = {'tuner_type': 'lora'}
THINKS = {'template': 'qwen3', 'dataset': '{turns}'}
PACKS = {'packing': True, 'micro_batch_size': 1, 'max_length': 200, 'global_batch_size': 2}
COSINE = {'lr_decay_style': 'cosine'}
WSD = {'lr_decay_style': 'WSD', 'lr_wsd_decay_iters': 2}
RISING_DECAY = {'weight_decay_incr_style': 'linear', 'start_weight_decay': 0.1, 'end_weight_decay': 0.2}
SHUFFLED = {'train_dataloader_shuffle': True}
FROZEN = {'freeze_parameters': 'decoder'}
VALIDATED = {'val_dataset': '{chat}', 'eval_iters': 1}
MTP = {'mtp_num_layers': 1}
SAVES = {'save_safetensors': True}
CAPPED = {'moe_expert_capacity_factor': 0.5}
RESUMES = {**RESUMABLE, 'mcore_model': '{full}', 'finetune': False, 'train_iters': 4}
TRAINS_VISION = {'freeze_vit': False, 'freeze_aligner': False}

CHANGES = {
    'sft': [
        ({}, {'model': '{other}', 'template': 'qwen3', 'system': 'Be brief.', 'max_length': 60, 'loss_scale': 'all'}),
        (
            {},
            {'use_chat_template': False, 'new_special_tokens': 'red', 'dataset': '{columns}', 'val_dataset': '{chat}'},
        ),
        (
            {},
            {
                'rope_scaling': '{"rope_type": "linear", "factor": 4.0}',
                'split_dataset_ratio': 0.1,
                'dataset_shuffle': True,
            },
        ),
        ({}, {'train_dataloader_shuffle': True, 'tuner_type': 'lora', 'global_batch_size': 2, 'train_iters': 2}),
        ({}, {'freeze_parameters': 'decoder', 'freeze_parameters_regex': 'mlp', 'freeze_parameters_ratio': 0.5}),
        ({}, {'calculate_per_token_loss': False, 'enable_dft_loss': True, 'enable_channel_loss': True}),
        (
            {},
            {
                'lr': 1e-3,
                'lr_decay_style': 'linear',
                'lr_warmup_iters': 2,
                'lr_warmup_fraction': 0.5,
                'weight_decay': 1,
            },
        ),
        ({}, {'clip_grad': 0, 'adam_beta1': 0.5, 'adam_beta2': 0.5, 'adam_eps': 1e-2, 'logging_steps': 3}),
        ({}, {'save_steps': 1, 'save_safetensors': True, 'create_checkpoint_symlink': True, 'mcore_model': '{full}'}),
        ({}, {'bf16': True, 'fp16': True, 'padding_free': False}),
        ({**BF16, 'bf16': None, 'fp16': None}, {'torch_dtype': 'float16'}),
        ({'max_length': 60}, {'truncation_strategy': 'right', 'strict': True}),
        (THINKS, {'is_binary_loss_scale': False, 'agent_template': 'react_en'}),
        ({'dataset': '{columns}'}, {'columns': '{"other": "response", "output": "unused"}'}),
        (THINKS, {'add_non_thinking_prefix': False, 'disable_ignore_empty_think': True, 'preserve_thinking': False}),
        ({'dataset_shuffle': True}, {'data_seed': 1}),
        (SHUFFLED, {'streaming': True}),
        ({**PACKS, 'packing': False}, {'packing': True}),
        (PACKS, {'packing_length': 256, 'packing_strategy': 'sequential'}),
        ({**SHUFFLED, 'padding_free': False, 'ranks': 2}, {'data_sharding': True, 'group_by_length': True}),
        (FROZEN, {'trainable_parameters': 'decoder.layers.0', 'trainable_parameters_regex': 'mlp'}),
        (
            LORA,
            {
                'seed': 1,
                'target_modules': 'linear_qkv',
                'target_regex': '.*linear_fc1',
                'modules_to_save': 'output_layer',
            },
        ),
        (LORA, {'lora_rank': 2, 'lora_alpha': 4}),
        (LORA, {'adapters': '{lora}', 'mcore_adapter': '{lora}'}),
        ({**LORA, **SAVES}, {'merge_lora': False}),
        ({'global_batch_size': 20, 'train_iters': 1}, {'num_train_epochs': 1}),
        ({'global_batch_size': 20}, {'save_strategy': 'epoch'}),
        (COSINE, {'min_lr': 1e-3, 'lr_decay_iters': 9}),
        ({'lr_warmup_iters': 2}, {'lr_warmup_init': 1e-3}),
        (WSD, {'lr_wsd_decay_style': 'linear', 'lr_wsd_decay_iters': 1}),
        (RISING_DECAY, {'weight_decay_incr_style': 'cosine', 'start_weight_decay': 0, 'end_weight_decay': 1}),
        ({'use_distributed_optimizer': False}, {'optimizer': 'sgd'}),
        ({'use_distributed_optimizer': False, 'optimizer': 'sgd'}, {'sgd_momentum': 0.1}),
        ({'save_steps': 1}, {'save_total_limit': 2}),
        (SAVES, {'no_save_optim': False, 'max_shard_size': '100KB'}),
        (RESUMES, {'finetune': True, 'no_load_optim': True}),
        (VALIDATED, {'eval_iters': 2, 'eval_steps': 1, 'val_dataset_shuffle': True}),
    ],
    'biased': [(LORA, {'lora_bias': 'all'})],
    'moe': [
        ({}, {'moe_aux_loss_coeff': 0.1, 'moe_z_loss_coeff': 0.1, 'moe_expert_capacity_factor': 0.5}),
        ({'moe_aux_loss_coeff': 0.1}, {'moe_router_load_balancing_type': 'none'}),
        (CAPPED, {'moe_token_drop_policy': 'position'}),
    ],
    'vision': [
        ({}, {'freeze_vit': False, 'freeze_aligner': False, 'mtp_num_layers': 1}),
        (TRAINS_VISION, {'freeze_llm': True, 'vit_lr': 0.1, 'aligner_lr': 0.1}),
        (MTP, {'mtp_loss_scaling_factor': 1, 'mtp_decoder_input_detach': True}),
    ],
    'dpo': [
        ({}, {'rlhf_type': 'rm', 'loss_type': 'hinge', 'beta': 0.5, 'rpo_alpha': 1, 'reference_free': True}),
        ({}, {'label_smoothing': 0.2, 'f_divergence_type': 'js_divergence', 'ref_model': '{other}'}),
        ({}, {'mcore_ref_model': '{full}'}),
        (LORA, {'ref_adapters': '{lora}', 'mcore_ref_adapter': '{lora}'}),
        ({'rlhf_type': 'rm'}, {'center_rewards_coefficient': 0.1}),
    ],
    'kto': [
        ({'lr': 1e-3, 'global_batch_size': 12}, {'desirable_weight': 2, 'undesirable_weight': 2, 'calculate_KL': False})
    ],
    'classes': [({'model': '{other}'}, {'num_labels': 4, 'problem_type': 'multi_label_classification'})],
    'regression': [({'model': '{other}', 'loss_scale': 'all'}, {'task_type': 'causal_lm'})],
    'infonce': [({}, {'mrl_dims': '{"8": 1}'})],
}
WITH_THE_SETTING = {'lora_dropout': 0.5, 'use_rslora': True}
# A value other than the default for each flag that the ledger calls ignored.
IGNORED = {
    'quant_method': 'bnb',
    'quant_bits': 4,
    'hqq_axis': 1,
    'bnb_4bit_compute_dtype': 'float16',
    'bnb_4bit_quant_type': 'fp4',
    'bnb_4bit_use_double_quant': False,
    'bnb_4bit_quant_storage': 'uint8',
    'max_new_tokens': 3,
    'num_beams': 2,
    'stream': True,
    'logprobs': True,
    'top_logprobs': 2,
    'attn_impl': 'eager',
    'experts_impl': 'eager',
    'device_map': 'cpu',
    'max_memory': '{"cpu": "1GB"}',
    'init_strategy': 'zero',
    'use_swift_lora': True,
    'sequence_parallel_size': 2,
    'sequence_packing_scheduler': 'dp_balanced',
    'decision_drop_instructions': 0.5,
    'decision_subsample_options': 2,
    'decision_state_as_text': 0.5,
    'decision_shuffle_fields': True,
}
