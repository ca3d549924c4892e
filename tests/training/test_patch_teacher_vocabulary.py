"""GKD compares the same tokens, whatever the sizes of the two vocabularies are."""

import pytest

from tests.harness import long, reference, tiny_models
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.routers import ONE_PLAIN_STEP, gradients
from tests.harness.tensors import canonical, worst_difference
from tests.harness.training import train, without

STUDENT_SIZE = 384
TP = {'tensor_model_parallel_size': 2}
# The student does not generate, so the job needs no rollout engine. With beta 0.5, the loss is Jensen-Shannon's.
GKD = {'rlhf_type': 'gkd', 'teacher_model_type': 'qwen3', 'lmbda': 0, 'beta': 0.5, 'temperature': 1}


def gkd_job(sft, folder, teacher_size, **changes):
    in_process(tiny_models.build, 'qwen3', folder, 1, {'vocab_size': teacher_size})
    return {**sft, **ONE_PLAIN_STEP, **GKD, 'teacher_model': folder, **changes}


def divergence(student, teacher, topk):
    """Return the Jensen-Shannon divergence of two logit vectors."""
    import torch

    if topk:
        tokens = teacher.topk(topk).indices
        tokens = tokens[tokens < STUDENT_SIZE]
        student = student[tokens]
        teacher = teacher[tokens]
    # On one rank, ms-swift gives a token that one model lacks the other model's logit.
    student = torch.cat([student, teacher[len(student) :]])
    teacher = torch.cat([teacher, student[len(teacher) :]])
    distributions = torch.stack([student.softmax(0), teacher.softmax(0)])
    return (distributions * (distributions / distributions.mean(0)).log()).sum() / 2


def first_step_in_transformers(flags):
    """Return the loss and the gradients of the job's first step."""
    import torch
    from transformers import AutoModelForCausalLM

    student = AutoModelForCausalLM.from_pretrained(flags['model'])
    teacher = AutoModelForCausalLM.from_pretrained(flags['teacher_model']).requires_grad_(False)
    rows = reference.encode({**flags, 'rlhf_type': None})[: flags['global_batch_size']]
    losses = []
    for row in rows:
        tokens = torch.tensor([row['input_ids']])
        student_logits = student(tokens).logits[0]
        teacher_logits = teacher(tokens).logits[0]
        for index, label in enumerate(row['labels'][1:]):
            if label != -100:
                losses.append(divergence(student_logits[index], teacher_logits[index], flags.get('gkd_logits_topk')))
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), canonical({name: weight.grad for name, weight in student.named_parameters()})


def assert_matches_transformers(flags, run):
    loss, expected = in_process(first_step_in_transformers, flags)
    assert run.losses[0] == pytest.approx(loss, rel=1e-4)
    assert worst_difference(gradients(flags, run), expected)[0] < 1e-4


@pytest.mark.parametrize('teacher_size', [392, long(391)], ids=['larger', 'larger-and-odd'])
def test_a_larger_teacher(sft, tmp_path, teacher_size):
    flags = gkd_job(sft, tmp_path / 'teacher', teacher_size, **TP)
    patched = train(flags, tmp_path / 'patched', ranks=2)
    assert_matches_transformers(flags, patched)

    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=without('teacher-vocabulary'))
    assert worst_difference(gradients(flags, unpatched), gradients(flags, patched))[0] > 0.1
    assert 'teacher-vocabulary' in flagged(unpatched)
    assert 'teacher-vocabulary' not in flagged(patched)


@pytest.mark.parametrize('teacher_size', [long(376), long(383)], ids=['smaller', 'smaller-with-equal-shards'])
def test_a_smaller_teacher(sft, tmp_path, teacher_size):
    flags = gkd_job(sft, tmp_path / 'teacher', teacher_size, **TP)
    patched = train(flags, tmp_path / 'patched', ranks=2)
    assert_matches_transformers(flags, patched)

    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=without('teacher-vocabulary'))
    assert unpatched.losses[0] != pytest.approx(patched.losses[0], rel=1e-4)
    assert 'teacher-vocabulary' in flagged(unpatched)
    assert 'teacher-vocabulary' not in flagged(patched)


@pytest.mark.parametrize(
    'ranks, unpatched_error', [long(1, 'out of bounds'), long(2, 'not finite')], ids=['one-rank', 'tp']
)
def test_best_tokens_that_the_student_lacks(sft, tmp_path, ranks, unpatched_error):
    flags = gkd_job(sft, tmp_path / 'teacher', 400, gkd_logits_topk=16, tensor_model_parallel_size=ranks)
    assert_matches_transformers(flags, train(flags, tmp_path / 'patched', ranks=ranks))

    unpatched = train(flags, tmp_path / 'unpatched', ranks=ranks, env=without('teacher-vocabulary'))
    assert unpatched_error in unpatched.job.errors[0]
