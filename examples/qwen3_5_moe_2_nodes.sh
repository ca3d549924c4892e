#!/usr/bin/env bash
# Qwen3.5-35B-A3B on 2 nodes of 8 H200: the job of https://github.com/modelscope/ms-swift/issues/9123.
# Run it on each node with NODE_RANK, MASTER_ADDR, MODEL and DATASET set. Extra flags are passed on.
NNODES=2 NPROC_PER_NODE=8 \
megatron sft \
    --model "${MODEL:?}" --dataset "${DATASET:?}" \
    --load_from_cache_file true --split_dataset_ratio 0.01 --max_length 8192 \
    --dataloader_num_workers 8 --dataset_num_proc 8 \
    --tensor_model_parallel_size 8 --pipeline_model_parallel_size 2 --expert_model_parallel_size 8 \
    --sequence_parallel true --attention_backend flash --cross_entropy_loss_fusion true \
    --micro_batch_size 1 --global_batch_size 16 --num_train_epochs 3 \
    --recompute_granularity full --recompute_method uniform --recompute_num_layers 1 --optimizer_cpu_offload true \
    --finetune true --freeze_llm false --freeze_vit true --freeze_aligner true \
    --lr 1e-5 --lr_warmup_fraction 0.05 --min_lr 1e-6 \
    --eval_steps 200 --save_steps 200 --save_safetensors true --no_save_optim true --no_save_rng true \
    "$@"
