#!/usr/bin/env bash
# Full DPO of Qwen3-8B on 8 Ascend NPUs, the kind of job in https://github.com/modelscope/ms-swift/issues/8459.
# Source CANN's set_env.sh and set DATASET first: see docs/ascend.md. Extra flags are passed on.
ASCEND_RT_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 NPROC_PER_NODE=8 \
megatron rlhf --rlhf_type dpo \
    --model "${MODEL:-Qwen/Qwen3-8B}" --dataset "${DATASET:?}" --tuner_type full --beta 0.1 \
    --load_from_cache_file true --split_dataset_ratio 0.01 --max_length 4096 \
    --tensor_model_parallel_size 2 --pipeline_model_parallel_size 2 --sequence_parallel true \
    --attention_backend flash --gradient_accumulation_fusion false --masked_softmax_fusion false \
    --micro_batch_size 1 --global_batch_size 16 --num_train_epochs 1 \
    --recompute_granularity full --recompute_method uniform --recompute_num_layers 1 \
    --lr 5e-7 --lr_warmup_fraction 0.05 --min_lr 5e-8 \
    --eval_steps 200 --save_steps 200 --save_total_limit 2 --save_safetensors true \
    "$@"
