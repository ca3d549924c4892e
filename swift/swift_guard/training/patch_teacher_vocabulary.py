"""teacher-vocabulary: in GKD, compare the same tokens if the teacher's vocabulary has another size than the student's.

Upstream: models of one family often pad their vocabularies to different sizes, such as 151,936 and 152,064 in Qwen2.5.
`_align_vocab` fills up the narrower logits with the last columns of the wider ones. With `--gkd_logits_topk`, the
student's logits are looked up at the teacher's best tokens.

Problem: (1) Under tensor parallelism, each model's vocabulary is split evenly over the ranks, so the two shards of a
rank start at different tokens. Every rank but the first compares unlike tokens. (2) If one of the teacher's best tokens
is beyond the student's vocabulary, the lookup fails on one rank, and gives a loss that is not finite under TP.

Fix: (1) Split the teacher's logits again, at the student's boundaries, before upstream fills them up. (2) Leave such a
token out of both distributions.
"""

import dataclasses
import math
from functools import partial
from importlib import import_module
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.model import ModelFacts
from swift_guard.audit.saved import Outputs
from swift_guard.audit.unknown import Unknown
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import Original, T, Tensor, Trainer, dist, mpu, torch

_TRAINER_MODULE = 'swift.megatron.trainers.gkd_trainer'
_LOSS_MODULE = 'swift.rlhf_trainers.gkd_loss'

PATCH = Patch(
    group='results',
    fault="In GKD under tensor parallelism, a teacher whose vocabulary has another size than the student's is compared "
    "on the wrong tokens. With `--gkd_logits_topk`, a teacher's token that the student lacks crashes the job.",
    retire_when='ms-swift aligns the two vocabularies across the tensor-parallel ranks.',
    changes_numbers="GKD's loss and gradient, if the two vocabularies differ in size.",
    fault_in={_LOSS_MODULE: '_align_vocab', 'swift.megatron.trainers.gkd_utils': 'tp_gather_topk'},
    swaps={_LOSS_MODULE: '_align_vocab', _TRAINER_MODULE: 'tp_gather_topk'},
    calls={f'{_LOSS_MODULE}:gkd_loss': '_align_vocab'},
)

_ROWS_PER_GATHER = 512  # limits the memory for full-vocabulary logits. Upstream's loss uses chunks of this size too
# A logit whose probability is 0. With -inf, the divergence would be NaN. This value stays finite in fp16 when it is
# divided by a temperature of 0.02 or more.
_IMPOSSIBLE = -1000.0


@PATCH.wraps(f'{_TRAINER_MODULE}:MegatronGKDTrainer.loss_func')
def compare_like_tokens(original: Original[T], self: Trainer, *args: object, **kwargs: Any) -> T:
    teacher_output = kwargs.get('teacher_output')
    student_size = self.config.padded_vocab_size
    teacher_size = _teacher_vocabulary_size(self)
    if teacher_output is None or teacher_size == student_size:
        return original(self, *args, **kwargs)

    if teacher_output.is_topk_mode:
        kwargs['teacher_output'] = _without_unknown_tokens(teacher_output, student_size)
        module = import_module(_TRAINER_MODULE)
        with swapped(module, tp_gather_topk=partial(_gather_known_tokens, module.tp_gather_topk, student_size)):
            return original(self, *args, **kwargs)

    if teacher_size is None or mpu.get_tensor_model_parallel_world_size() == 1:
        return original(self, *args, **kwargs)
    module = import_module(_LOSS_MODULE)
    with swapped(module, _align_vocab=partial(_align_shards, module._align_vocab, student_size, teacher_size)):
        return original(self, *args, **kwargs)


def _teacher_vocabulary_size(trainer: Trainer) -> int | None:
    """Return the size of the teacher's vocabulary, or None if the job has not loaded a teacher of its own."""
    config = getattr(trainer, 'teacher_config', None)
    if config is None:
        return None
    return config.padded_vocab_size


def _without_unknown_tokens(teacher_output: Any, student_size: int) -> Any:
    """Return the teacher's best tokens, with a probability of 0 for those that the student does not have."""
    is_unknown = teacher_output.topk_indices >= student_size
    values = teacher_output.topk_logprobs.masked_fill(is_unknown, _IMPOSSIBLE)
    return dataclasses.replace(teacher_output, topk_logprobs=values)


def _gather_known_tokens(gather: Original[Tensor], student_size: int, logits: Tensor, indices: Tensor) -> Tensor:
    """Return the student's logits for these tokens, with a probability of 0 for those that it does not have."""
    is_unknown = indices >= student_size
    return gather(logits, indices.masked_fill(is_unknown, 0)).masked_fill(is_unknown, _IMPOSSIBLE)


def _align_shards(align: Original[T], student_size: int, teacher_size: int, student: Tensor, teacher: Tensor) -> T:
    """Call upstream's `align` with two shards that start at the same token. Both have the shape [rows, tokens]."""
    rank = mpu.get_tensor_model_parallel_rank()
    start = rank * student.shape[-1]
    end = min(start + student.shape[-1], teacher_size)
    if rank == mpu.get_tensor_model_parallel_world_size() - 1:
        end = teacher_size  # the last rank also takes the tokens that only the teacher has
    teacher = _gather_columns(teacher, start, end)

    # A vocabulary that the ranks cannot split evenly has been extended by rows that are no tokens.
    student = student[:, : student_size - start]
    if teacher_size < student_size:
        # `align` copies some of the student's logits into the teacher's, but only on the last ranks. The backward pass
        # of the teacher's softmax is a collective, so it must run on all ranks. Adding this empty sum ensures that.
        teacher = teacher + student[:, :0].sum().to(teacher.dtype)
    return align(student, teacher)


def _gather_columns(shard: Tensor, start: int, end: int) -> Tensor:
    """Return the columns from `start` to `end` of a matrix whose columns are split over the tensor-parallel ranks."""
    columns = shard.new_empty(len(shard), max(0, end - start))
    for first_row in range(0, len(shard), _ROWS_PER_GATHER):
        rows = slice(first_row, first_row + _ROWS_PER_GATHER)
        own_part = shard[rows].contiguous()
        parts = [torch.empty_like(own_part) for _ in range(mpu.get_tensor_model_parallel_world_size())]
        dist.all_gather(parts, own_part, group=mpu.get_tensor_model_parallel_group())
        columns[rows] = torch.cat(parts, dim=-1)[:, start:end]
    return columns


def _student_size_in_config(job: JobFacts) -> int:
    saved = job.outputs.model
    if job['new_special_tokens'] and saved and saved.config:  # the new tokens may have enlarged the vocabulary
        return ModelFacts({'model': str(saved.path)}, Outputs(None)).value('vocab_size')
    return job.model.value('vocab_size')


def _teacher_size_in_config(job: JobFacts) -> int:
    teacher = ModelFacts({'model_dir': job['teacher_model_dir'], 'model': job['teacher_model']}, Outputs(None))
    if teacher.base is None:
        raise Unknown("the teacher's config.json is not where --teacher_model says")
    return teacher.value('vocab_size')


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when="GKD with TP, and a teacher whose `vocab_size` differs from the student's, such as Qwen2.5-7B and "
        'Qwen2.5-0.5B',
        consequence='On every TP rank but the first, the loss compares different tokens.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's distillation loss",
    )
)
def unlike_tokens_compared(job: JobFacts) -> str | Possibly | None:
    # With --gkd_logits_topk, tokens are looked up by their id. Such a job is either right or crashes.
    if job['rlhf_type'] != 'gkd' or job.tp == 1 or job['gkd_logits_topk'] or job.is_export:
        return None
    if not job['teacher_model'] or job['teacher_model'] == job['model']:
        return None
    teacher_size = _teacher_size_in_config(job)
    student_size = _student_size_in_config(job)
    if teacher_size == student_size:
        return None
    evidence = f"The teacher's vocab_size is {teacher_size:d} and the student's is {student_size:d}, with TP {job.tp}."
    if math.ceil(teacher_size / job.tp) == math.ceil(student_size / job.tp):
        return Possibly(f'{evidence} The shards start at the same tokens, so only the last few columns are wrong.')
    return evidence
