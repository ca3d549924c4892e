#!/usr/bin/env bash
# Makes SmolLM2 prefer one-word answers, through Megatron DPO on two CPU ranks. Extra flags are passed on.
SWIFT_GUARD_DEVICE=cpu NPROC_PER_NODE=2 \
megatron rlhf --rlhf_type dpo \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --model_type llama --template chatml \
    --use_hf true --check_model false \
    --dataset "$(dirname "$0")/data/short_answers.jsonl" --system 'Be helpful.' \
    --torch_dtype float32 --bf16 false --fp16 false \
    --micro_batch_size 2 --global_batch_size 4 --train_iters 12 --lr 5e-5 --rpo_alpha 1 --max_length 128 \
    --logging_steps 1 --dataloader_num_workers 0 --no_save_optim true --no_save_rng true \
    --output_dir output/cpu_dpo "$@"
