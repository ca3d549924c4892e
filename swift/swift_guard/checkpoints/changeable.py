"""List the flags and settings that may differ between two launches of one job.

An automatic resume refuses a checkpoint if any other flag or setting has changed. `make docs` prints these lists.
"""

import fnmatch
from typing import Any

from swift_guard import settings

# A heading for the manual -> patterns of flag names, in which `*` stands for any text.
FLAGS = {
    'Layout': (
        '*_parallel_size', 'sequence_parallel', 'micro_batch_size', 'padding_free', 'mlp_padding_free',
        'decoder_*_pipeline_num_layers', 'account_for_*_in_pipeline_split', 'pipeline_model_parallel_layout',
        'microbatch_group_size_per_vp_stage', 'use_distributed_optimizer', 'use_megatron_fsdp',
        'data_parallel_sharding_strategy', 'cp_*', 'local_rank',
    ),
    'Speed and memory': (
        '*recompute*', '*_fusion', '*_fusion_impl', '*overlap*', 'align_*', 'batch_p2p_comm', 'nccl_comm_warmup',
        'attention_backend', '*attn_impl', 'experts_impl', 'vit_gradient_checkpointing*', '*offload*', 'manual_gc*',
        'use_precision_aware_optimizer', 'optimizer_cuda_graph', 'use_cpu_initialization', 'use_fused_mhc',
        'moe_grouped_gemm', 'moe_token_dispatcher_type', 'moe_enable_deepep', 'dataloader_*', '*_num_proc',
        'load_from_cache_file', 'download_mode', 'vllm_*', 'sleep_level', 'move_model_batches',
        'enable_npu_model_patch',
    ),
    'Saving and loading': (
        'output_dir', 'add_version', 'save_*', 'no_save_*', 'no_load_*', 'async_save', 'use_persistent_ckpt_worker',
        'dist_ckpt_*', 'distrib_optim_*', 'strict_fsdp_dtensor_load', 'merge_lora', 'max_shard_size',
        'create_checkpoint_symlink', 'finetune',
    ),
    'Evaluation and logging': (
        'eval_*', '*val_dataset*', 'num_generations_eval', 'metric_for_best_model', 'greater_is_better',
        'logging_steps', 'log_*', 'report_to', 'tensorboard_*', 'wandb_*', 'swanlab_*', 'enable_channel_loss',
        'callbacks',
    ),
    'Environment': (
        'use_hf', 'hub_token', 'check_model', 'ddp_*', 'ignore_args_error', 'strict', 'local_repo_path', 'ray_exp_name',
        'device_groups', 'external_plugins', 'custom_register_path', 'teacher_model_server', '*ref_model',
        '*ref_adapter*',
    ),
}  # fmt: skip

# These flags match a pattern above, but change what the job computes.
_EXCEPTIONS = ('sync_ref_model',)

SETTINGS: tuple[settings.Setting[Any], ...] = (
    settings.PROFILE,
    settings.ENABLE,
    settings.DISABLE,
    settings.DEVICE,
    settings.KERNELS,
    settings.PROBE_TIMEOUT,
    settings.HEARTBEAT_TIMEOUT,
    settings.FILE_WAIT,
    settings.HANG_TIMEOUT,
    settings.GRACE,
    settings.LEFTOVERS,
    settings.RESUME,
    settings.MERGE,
    settings.SAVE_MEMORY,
    settings.MODE,
    settings.PLAN_DEVICE,
    settings.VERIFY_TIMEOUT,
    settings.FAST,
    *settings.speed_options(),
    settings.BALANCE_TOKENS,
    settings.PEAK_TFLOPS,
    settings.SKIP_NON_FINITE,
    settings.CONSOLE,
)


def flag_may_change(name: str) -> bool:
    """Return whether a resume may give this flag another value."""
    if name in _EXCEPTIONS:
        return False
    for patterns in FLAGS.values():
        for pattern in patterns:
            if fnmatch.fnmatchcase(name, pattern):
                return True
    return False
