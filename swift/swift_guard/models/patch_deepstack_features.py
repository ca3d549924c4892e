"""deepstack-features: add Qwen3-VL's deepstack features to the right tokens, and give them their complete gradient.

Upstream: Qwen3-VL and Qwen3-Omni add features from inner layers of the vision tower to the image and video tokens,
after each of the first decoder layers. `Qwen3VL_Vit._get_inputs_embeds` returns these deepstack features with a mask
of the tokens, and cuts both down to the rank's part of the sequence.

Problem: (1) The features are ordered sample by sample. The mask has the shape [sequence, batch], so it selects tokens
position by position. In a padded micro-batch with media in two samples, the features go to the wrong tokens. With
context parallelism the job crashes, because only the first sample's mask is read. (2) Megatron averages the tower's
gradients over the tensor-parallel ranks, which is right if each rank has the complete gradient. With sequence
parallelism a rank has only its own tokens' part of the deepstack gradient, so that gradient is divided by the TP size.

Fix: have upstream return the features of the entire micro-batch. Then select the rank's features in the order of its
mask, and sum their gradient over the tensor-parallel ranks in the backward pass.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.unknown import Unknown
from swift_guard.models.evidence import jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import Batch, Config, Model, Original, Tensor, mcore, mpu, torch

_TOWER = 'mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit'
_NOT_VISUAL = -1  # in place of a feature's number, for a token that has no feature
_FAMILIES = ('qwen3_vl', 'qwen3_vl_moe', 'qwen3_omni_moe')
# These jobs put several sequences into a micro-batch for each row.
_PAIRED_METHODS = ('dpo', 'rm')
_PAIRED_TASKS = ('embedding', 'reranker', 'generative_reranker')
_LINEAR_LAYERS_OF_TOWER = {'linear_fc1', 'linear_fc2', 'qkv', 'proj'}

PATCH = Patch(
    group='results',
    fault="With `--padding_free false`, Qwen3-VL and Qwen3-Omni add an image's deepstack features to the wrong tokens "
    'if two samples of a micro-batch have images or videos, as every DPO pair does. With context parallelism such a '
    "job crashes. With sequence parallelism, the tower's gradient through these features is divided by the TP size.",
    retire_when='mcore-bridge orders the features like their mask, and sums their gradient over the ranks.',
    changes_numbers='The loss and the gradients of Qwen3-VL and Qwen3-Omni on padded micro-batches, and the gradients '
    'of their vision tower under sequence parallelism.',
    versions=MCORE_BRIDGE,
    fault_in={_TOWER: '_get_inputs_embeds'},
    swaps={'megatron.core.model_parallel_config:ModelParallelConfig': 'context_parallel_size sequence_parallel'},
    needs={'mcore_bridge.utils': 'split_cp_inputs'},
)


@PATCH.wraps(f'{_TOWER}._get_inputs_embeds')
def match_features_to_tokens(
    original: Original[Batch], self: Model, inputs_embeds: Tensor, inputs: Batch, *args: object, **kwargs: object
) -> Batch:
    """Return upstream's result, with this rank's mask and with one feature for each token that the mask selects."""
    config = self.config
    splits_over_tp = config.sequence_parallel and mpu.get_tensor_model_parallel_world_size() > 1
    is_split = splits_over_tp or config.context_parallel_size > 1
    if not is_split and inputs_embeds.shape[0] == 1:
        return original(self, inputs_embeds, inputs, *args, **kwargs)

    with swapped(config, context_parallel_size=1, sequence_parallel=False):
        result = original(self, inputs_embeds, inputs, *args, **kwargs)
    if result['visual_pos_masks'] is None:  # the micro-batch has only text
        return result

    numbers = _feature_numbers(result['visual_pos_masks'])
    if config.context_parallel_size > 1:
        numbers = _context_parallel_part(numbers, inputs, config)
    if splits_over_tp:
        numbers = numbers.chunk(mpu.get_tensor_model_parallel_world_size())[mpu.get_tensor_model_parallel_rank()]
    mask = numbers != _NOT_VISUAL
    result['visual_pos_masks'] = mask

    features = result['deepstack_visual_embeds']  # [layer, feature, hidden], or None for a tower without deepstack
    if features is None:
        return result
    if splits_over_tp:
        features = mcore.tensor_parallel.copy_to_tensor_model_parallel_region(features)
    count = features.shape[1]
    if is_split:
        count = int(mask.sum())  # This waits for the device, as upstream's own cut does.
    order = _select_without_sync(numbers, mask, count)
    result['deepstack_visual_embeds'] = features.index_select(1, order)
    return result


def _feature_numbers(mask: Tensor) -> Tensor:
    """Return the number of each token's feature, counted sample by sample. Both tensors are [sequence, batch]."""
    by_sample = mask.t()
    numbers = by_sample.flatten().cumsum(0).view(by_sample.shape) - 1
    return numbers.masked_fill(~by_sample, _NOT_VISUAL).t().contiguous()


def _context_parallel_part(numbers: Tensor, inputs: Batch, config: Config) -> Tensor:
    """Return the positions that this context-parallel rank holds. The embeddings are cut in the same way."""
    from mcore_bridge.utils import split_cp_inputs

    boundaries = getattr(inputs.get('packed_seq_params'), 'cu_seqlens_q', None)
    mode = getattr(config, 'cp_partition_mode', 'zigzag')
    if mode == 'zigzag':  # the only mode of older releases, which have no parameter for it
        return split_cp_inputs(numbers, boundaries, 0)
    return split_cp_inputs(numbers, boundaries, 0, cp_partition_mode=mode)


def _select_without_sync(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return `values[mask]` for a mask that selects `count` values. Indexing would wait for the device to count."""
    selected = mask.flatten()
    slots = selected.cumsum(0) * selected  # slot 0 receives every value that is not selected
    result = torch.zeros(selected.numel() + 1, dtype=values.dtype, device=values.device)
    return result.scatter(0, slots, values.flatten())[1 : count + 1]


def _has_deepstack(job: JobFacts) -> bool:
    if not jobs.has_model(job, *_FAMILIES):
        return False
    try:
        config = job.model.config
    except Unknown:
        return True  # every published model has deepstack features
    tower = config.get('thinker_config', config).get('vision_config') or {}
    return bool(tower.get('deepstack_visual_indexes', True))


def _trains_tower(job: JobFacts) -> bool:
    """Return whether the job trains a weight of the vision tower or of the aligner."""
    is_unfrozen = job['freeze_vit'] is False or job['freeze_aligner'] is False
    if job['tuner_type'] == 'lora_llm':
        return True
    if not job.is_lora:
        return is_unfrozen or any(name.startswith('visual') for name in job['trainable_parameters'] or [])

    # The two flags count only for `all-linear`. Any other target applies to each layer of that name.
    targets = job['target_regex'] or job['target_modules'] or ['all-linear']
    if isinstance(targets, str):
        return 'visual' in targets
    if 'all-linear' in targets:
        return is_unfrozen
    return any(target in _LINEAR_LAYERS_OF_TOWER for target in targets)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Qwen3-VL or Qwen3-Omni with `--padding_free false`, and images or videos in two samples of a '
        'micro-batch. Every DPO pair with an image is such a micro-batch',
        consequence='The deepstack features are added to the wrong tokens.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's deepstack features",
    )
)
def features_added_to_wrong_tokens(job: JobFacts) -> jobs.Answer:
    # With the unfused backend, ms-swift turns padding-free batches off after it has saved the flags.
    is_padded = job['padding_free'] is False or 'unfused' in str(job['attention_backend'])
    if not is_padded or job.cp > 1 or not _has_deepstack(job):  # with CP, such a micro-batch crashes the job
        return None
    if job['rlhf_type'] in _PAIRED_METHODS or job['task_type'] in _PAIRED_TASKS:
        return jobs.with_media(job, 'The job pads its micro-batches, which have several sequences for each row.')
    size = job['micro_batch_size'] or 1
    if size == 1:
        return None
    return jobs.with_media(job, f'The job pads its micro-batches of {size} samples.')


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='Qwen3-VL or Qwen3-Omni with `--sequence_parallel`, and a trained vision tower or aligner',
        consequence='The gradient through the deepstack features is divided by the TP size.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the gradients of this job's vision tower",
    )
)
def tower_gradient_divided(job: JobFacts) -> jobs.Answer:
    if not job.has_sequence_parallel or not _has_deepstack(job) or not _trains_tower(job):
        return None
    return jobs.with_media(job, f'The job trains the tower or the aligner with TP {job.tp} and sequence parallelism.')
