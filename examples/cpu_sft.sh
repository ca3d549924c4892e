#!/usr/bin/env bash
# Teaches SmolLM2 four facts, through Megatron on two CPU ranks. Extra flags are passed on.
SWIFT_GUARD_DEVICE=cpu NPROC_PER_NODE=2 \
megatron sft \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --model_type llama --template chatml \
    --use_hf true --check_model false \
    --dataset "$(dirname "$0")/data/facts.jsonl" --system 'Be helpful.' \
    --torch_dtype float32 --bf16 false --fp16 false \
    --micro_batch_size 4 --global_batch_size 8 --train_iters 12 --lr 2e-4 --max_length 128 \
    --logging_steps 1 --dataloader_num_workers 0 --no_save_optim true --no_save_rng true \
    --output_dir output/cpu_sft "$@"
