"""Record how a GKD step uses its teacher, and compute GKD's divergence from its definition.

The divergence is the generalised Jensen-Shannon divergence of Agarwal et al., "On-Policy Distillation of Language
Models". `rehearsal/gkd_job.py` makes the small student and the small teacher.
"""

from dataclasses import dataclass
from pathlib import Path

from swift_guard.upstream import Tensor, Trainer, torch

# The flags of a GKD job that the compared step keeps.
KEPT_FLAGS = ('teacher_model', 'teacher_model_type', 'beta', 'temperature', 'sft_alpha', 'gkd_logits_topk')
# With these flags, the responses come from the dataset, and no rollout engine starts.
OFFLINE_FLAGS = {'lmbda': 0.0, 'use_vllm': False}


@dataclass
class Distillation:
    """The teacher of the compared step, and the settings of its loss."""

    teacher: Path
    beta: float
    temperature: float
    sft_alpha: float
    top_k: int | None
    vocabularies_differ: bool
    teacher_may_tie: bool  # whether the teacher chooses its best tokens or experts, where rounding can break a tie


def describe(trainer: Trainer) -> Distillation | None:
    """Return how this trainer uses its teacher, or None if its method is not GKD."""
    args = trainer.args
    if args.rlhf_type != 'gkd':
        return None
    teacher_config = trainer.teacher_models[0].config
    return Distillation(
        teacher=Path(args.teacher_model),
        beta=args.beta,
        temperature=args.temperature,
        sft_alpha=args.sft_alpha,
        top_k=args.gkd_logits_topk,
        vocabularies_differ=teacher_config.padded_vocab_size != trainer.config.padded_vocab_size,
        teacher_may_tie=bool(args.gkd_logits_topk or teacher_config.num_moe_experts),
    )


def divergence(settings: Distillation, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the divergence between the two models' predictions of one token. Both logits are vectors."""
    student_logits, teacher_logits = _of_the_same_tokens(student_logits, teacher_logits, settings.top_k)
    student = (student_logits / settings.temperature).log_softmax(dim=0)
    teacher = (teacher_logits / settings.temperature).log_softmax(dim=0)

    # The general formula gives 0 at both ends, where GKD is defined as the forward and the reverse KL divergence.
    beta = settings.beta
    if beta == 0:
        return _kl_divergence(teacher, student)
    if beta == 1:
        return _kl_divergence(student, teacher)
    # In fp64, the small probabilities of a low temperature do not become 0.
    mixture = (beta * teacher.double().exp() + (1 - beta) * student.double().exp()).log()
    return beta * _kl_divergence(teacher, mixture) + (1 - beta) * _kl_divergence(student, mixture)


def _of_the_same_tokens(student: Tensor, teacher: Tensor, top_k: int | None) -> tuple[Tensor, Tensor]:
    """Return the student's and the teacher's logits of the tokens that the loss compares."""
    if top_k:
        tokens = teacher.topk(top_k).indices
        known_tokens = tokens[tokens < len(student)]
        return student[known_tokens], teacher[known_tokens]
    # On one rank, ms-swift gives a token that one model lacks the other model's logit.
    return torch.cat([student, teacher[len(student) :]]), torch.cat([teacher, student[len(teacher) :]])


def _kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum()
