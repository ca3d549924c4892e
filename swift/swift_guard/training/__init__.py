"""Fixes for what a job computes: its gradients, its losses and its evaluations.

A parallel layout should change only how fast a model trains. Most patches here fix a case in which unpatched ms-swift
computes other numbers than one rank would, and gives no warning. Each `patch_*.py` file stands alone, and opens with an
explanation of its fault. Start with `patch_sharded_grad_norm.py`, which is short and typical.

TP, PP, DP, CP, EP and ETP stand for tensor, pipeline, data, context, expert and expert-tensor parallelism. MTP is
multi-token prediction.

The gradient norm, which decides how much is clipped:
    patch_sharded_grad_norm.py, patch_replicated_grad_norm.py, patch_expert_grad_norm.py
    clipping.py              Decides whether a wrong norm has changed a run's weights, or only its log.

The gradients themselves:
    patch_expert_gradients.py, patch_gated_delta_gradients.py, patch_fsdp_lone_shard.py,
    patch_mtp_context_parallel.py, patch_loss_normalisation.py
    expert_parameters.py     Finds the routed experts' parameters and their gradients.
    mtp_shards.py            Counts and shifts tokens across context-parallel shards.
    trained_parts.py         Says which parts a job trains, for `swift-guard audit`.
    model_traits.py          Says what Megatron builds for a job, for `swift-guard audit`.

MoE routers:
    patch_aux_loss.py, patch_recompute_padding.py, patch_frozen_router_bias.py, patch_router_bias_precision.py
    aux_losses.py            Says how the strength of the auxiliary losses depends on the layout.
    aux_loss_results.py      Declares the wrong results of `aux-loss`.
    packed_padding.py        Finds the pad tokens of a padding-free batch.

Training in fp32 and fp16:
    patch_fp32_model_access.py, patch_fp32_optimizer_shards.py, patch_offload_fp32_gradients.py, patch_fp16_overflow.py

DPO and KTO:
    patch_reference_model.py, patch_reference_check.py, patch_reference_eval_mode.py, patch_loss_type.py
    reference.py             Chooses the reference model, and finds it again after a resume.
    wrong_reference.py       Tells from a job's files whether unpatched ms-swift gives it the wrong reference.
    dpo_first_step.py        Checks that the first step's loss and rewards have their known values.
    dpo_losses.py            Supplies the extra inputs that some DPO losses need.

GKD:
    patch_teacher_vocabulary.py

Reward models and classifiers:
    patch_score_head.py, patch_score_head_loading.py, patch_reward_margin.py

Evaluation:
    patch_whole_evaluation.py, patch_epoch_ends.py
    evaluation_coverage.py   Works out which validation samples unpatched ms-swift scores.
    evaluation_batches.py    Assigns each validation sample to exactly one micro-batch.

For the user's view, see docs/methods.md and docs/earlier-runs.md.
"""
