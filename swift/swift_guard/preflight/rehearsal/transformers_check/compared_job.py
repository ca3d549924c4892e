"""Turn a small job into one step of plain gradient descent in fp32, which transformers can repeat.

The step keeps the job's flags that say how the model is built, split over ranks, trained and saved. It leaves out the
flags that add terms to the loss, because transformers does not compute those terms. The routers' auxiliary losses are
the exception.
"""

import dataclasses
import json
from pathlib import Path

from swift_guard.preflight.job import CP, EP, ETP, TP, Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.rehearsal import scale_down, step
from swift_guard.preflight.rehearsal.data_sample import DataSample, has_media
from swift_guard.preflight.rehearsal.transformers_check import distillation
from swift_guard.preflight.sandbox import for_portable_backend
from swift_guard.upstream import Json, np, swift

# Each weight changes by its gradient times this number. The change is then far larger than the weight's rounding error.
STEP_SIZE = 1e3
MAX_RANKS = 4  # enough for two kinds of parallelism at once. The check `layout` covers the job's full layout

# Adam's first update is lr * g / (|g| + eps). With this epsilon, that is proportional to the gradient g.
_ADAM_EPSILON = 1e7
_MICRO_BATCHES = 2  # per rank, so that gradients are accumulated

_KEPT_FLAGS = (
    TP,
    CP,
    EP,
    ETP,
    'sequence_parallel',
    'mlp_padding_free',
    'linear_decoupled_in_proj',
    'moe_grouped_gemm',
    'moe_shared_expert_overlap',
    'vit_gradient_checkpointing',
    'modules_to_save',
    'use_rslora',
    'save_missing_weights',
    'beta',
)
_KEPT_FLAG_PREFIXES = ('freeze_', 'trainable_', 'target_', 'lora_', 'recompute_')
_BALANCING_FLAGS = ('moe_aux_loss_coeff', 'moe_router_load_balancing_type')
# The strength of the auxiliary losses depends on --calculate_per_token_loss, so that flag is kept along with them.
AUX_LOSS_FLAGS = (*_BALANCING_FLAGS, 'moe_z_loss_coeff', 'calculate_per_token_loss')
_ONE_STEP_FLAGS = {
    'train_iters': 1,
    'lr': STEP_SIZE * _ADAM_EPSILON,
    'adam_eps': _ADAM_EPSILON,
    'lr_decay_style': 'constant',
    'weight_decay': 0.0,
    'clip_grad': 0.0,
    'lora_dropout': 0.0,
    'lora_dtype': None,
    'truncation_strategy': 'left',
    'dataset_shuffle': False,
    'train_dataloader_shuffle': False,
    'logging_steps': 1,
    'no_save_optim': True,
    'no_save_rng': True,
}


def has_loss_over_tokens(job: Job) -> bool:
    """Return whether the job's model predicts tokens. Reward models, classifiers and embedding models do not."""
    return job['rlhf_type'] != 'rm' and job['task_type'] in (None, 'causal_lm')


def make(job: Job, data: DataSample, folder: Path, max_ranks: int) -> Job:
    """Write the step's samples into `folder`, and return the job that runs the step."""
    compared = step.in_fp32(_with_kept_flags(for_portable_backend(job).job)).changed(**_ONE_STEP_FLAGS)
    if job['rlhf_type'] == 'kto':  # KTO's rows can be trained as SFT rows, in which the auxiliary losses differ
        compared = Job('sft', compared.without('rlhf_type', 'beta', *AUX_LOSS_FLAGS).flags)
    if job['rlhf_type'] == 'dpo':  # the reference loss has no weights for single tokens in DPO
        compared = compared.without('loss_scale')
    if job['rlhf_type'] == 'gkd':
        gkd_flags = {name: job[name] for name in distillation.KEPT_FLAGS}
        compared = compared.without(*AUX_LOSS_FLAGS).changed(**gkd_flags, **distillation.OFFLINE_FLAGS)
    if job['tuner_type'] != 'full':
        compared = compared.changed(tuner_type='lora', merge_lora=True)
    compared = on_fewest_ranks(compared, max_ranks)

    micro_batch_size = min(2, job['micro_batch_size'])
    if job['packing']:
        micro_batch_size = 2  # two samples without padding stand in for a pack
    row_count = _MICRO_BATCHES * micro_batch_size * compared.data_parallel_size
    if job['rlhf_type'] == 'gkd':  # GKD requires a sample for each rank, even if it generates nothing
        row_count = max(row_count, compared.world_size)
    rows = dataclasses.replace(data, lines=_media_first(data.lines, row_count))
    return compared.changed(
        dataset=[rows.write(folder / 'step.jsonl', row_count, period=row_count)],
        padding_free=job['padding_free'] or job['packing'],
        micro_batch_size=micro_batch_size,
        global_batch_size=row_count,
    )


def without_update(compared: Job) -> Job:
    """Return a job that runs one micro-batch of the compared step on one rank, and saves the weights unchanged."""
    if compared['rlhf_type'] == 'gkd':  # the teacher has no part in what is loaded and saved
        compared = Job(
            'sft', compared.without('rlhf_type', *distillation.KEPT_FLAGS, *distillation.OFFLINE_FLAGS).flags
        )
    return compared.on_one_rank().changed(lr=1e-30, global_batch_size=compared['micro_batch_size'])


def _with_kept_flags(job: Job) -> Job:
    """Return the minimal job, with those flags of `job` that the step keeps."""
    template_flags = {field.name for field in dataclasses.fields(swift.arguments.TemplateArguments)}
    kept = {}
    for name, value in job.flags.items():
        if name in _KEPT_FLAGS or name in template_flags or name.startswith(_KEPT_FLAG_PREFIXES):
            kept[name] = value
    if job['attention_backend'] == 'unfused':  # the other backends do not all accept fp32
        kept['attention_backend'] = 'unfused'
    return plan.minimal_job(job).changed(**kept, **_aux_loss_flags(job))


def _aux_loss_flags(job: Job) -> Json:
    """Return the job's flags for its auxiliary losses, or no flags if all of their coefficients are 0."""
    flags = {name: job.flags[name] for name in AUX_LOSS_FLAGS if name in job.flags}
    if np.any(job['moe_aux_loss_coeff']):  # a number, or a list with one number for each balancing type
        return flags
    if job['moe_z_loss_coeff']:  # without a coefficient, the balancing type could be `sinkhorn`, which routes otherwise
        return {name: value for name, value in flags.items() if name not in _BALANCING_FLAGS}
    return {}


def on_fewest_ranks(job: Job, max_ranks: int) -> Job:
    """Give the job the fewest ranks that its layout needs. If those are too many, reduce the layout."""
    job = scale_down.with_smaller_replica(job, min(max_ranks, MAX_RANKS))
    return dataclasses.replace(job, nodes=1, ranks_per_node=scale_down.min_ranks(job))


def _media_first(lines: list[str], count: int) -> list[str]:
    """Choose up to `count` rows: as many as possible with media, and then one without, if the data has both kinds."""
    with_media = []
    text_only = []
    for line in lines:
        if has_media(json.loads(line)):
            with_media.append(line)
        else:
            text_only.append(line)
    if text_only:
        with_media = with_media[: count - 1]
    return (with_media + text_only)[:count]
