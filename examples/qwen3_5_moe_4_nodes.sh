#!/usr/bin/env bash
# Qwen3.5-35B-A3B on 4 nodes of 8 GPUs with one shared cache: the job of
# https://github.com/modelscope/ms-swift/issues/8234.
# Run it on each node with NODE_RANK, MASTER_ADDR, MODEL and DATASET set. Extra flags are passed on.
NNODES=4 NPROC_PER_NODE="${NPROC_PER_NODE:-8}" \
megatron sft \
    --model "${MODEL:?}" --dataset "${DATASET:?}" --tuner_type full \
    --load_from_cache_file true --split_dataset_ratio 0.01 --max_length 32768 --add_non_thinking_prefix true \
    --group_by_length true --padding_free false --dataloader_num_workers 8 --dataset_num_proc 8 \
    --tensor_model_parallel_size 1 --pipeline_model_parallel_size 2 --expert_model_parallel_size 4 \
    --decoder_first_pipeline_num_layers 24 --sequence_parallel true \
    --moe_permute_fusion true --moe_grouped_gemm true --moe_shared_expert_overlap true \
    --moe_aux_loss_coeff 1e-6 --moe_expert_capacity_factor 2 --mtp_num_layers 1 \
    --attention_backend flash --cross_entropy_loss_fusion true \
    --micro_batch_size 4 --global_batch_size 128 --num_train_epochs 3 \
    --recompute_granularity full --recompute_method uniform --recompute_num_layers 1 \
    --optimizer_cpu_offload true --optimizer_offload_fraction 0.62 --use_precision_aware_optimizer true \
    --finetune true --freeze_llm false --freeze_vit true --freeze_aligner true \
    --lr 1e-5 --lr_warmup_fraction 0.05 --min_lr 1e-6 \
    --eval_steps 8000 --save_steps 8000 --save_safetensors true --no_save_optim true --no_save_rng true \
    "$@"
