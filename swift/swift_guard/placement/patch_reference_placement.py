"""reference-placement: put the reference and teacher models on the device, as the policy is.

Upstream: `wrap_model` moves the policy to the device, and Megatron's `Float16Module` casts it to half precision. The
reference model of DPO or KTO, and the teacher of GKD, go through neither. The trainers move these models themselves,
but only without `--use_cpu_initialization`.

Problem: with `--use_cpu_initialization true` these models stay on the CPU, and the first step fails with "found at
least two devices". The reference also keeps any tensor that was created in fp32, such as MindSpeed's norm weights. It
then computes other log-probabilities than a policy with the same weights, so DPO's first loss is not ln 2.

Fix: after upstream has built the models, move them to `get_device()`, and give the reference the policy's dtypes.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.device import get_device
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult
from swift_guard.placement.audit import match_policy
from swift_guard.run import launch_log
from swift_guard.upstream import TEACHER_LOADERS, Original, Trainer

PATCH = Patch(
    group='core',
    fault='Reference and teacher models stay on the CPU under `--use_cpu_initialization true`. The reference also '
    'keeps fp32 tensors that the policy has in half precision.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift moves and casts the reference as it does the policy.',
    contract={
        'prepare_model': "When the method returns, the reference is on the device, and has the policy's data types."
    },
    changes_numbers="The reference model computes in the policy's data types.",
    # No `fault_in`: each tensor is compared with the policy's, so a release without the fault is left as it is.
    needs={'swift.megatron.trainers.gkd_trainer:MegatronGKDTrainer': 'teacher_models offload_teacher_model'},
)

_MAX_REWARD_FROM_ROUNDING = 0.05  # A larger first reward means other weights, as in training/dpo_first_step.py.


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer.prepare_model')
def place_like_the_policy(original: Original[None], self: Trainer) -> None:
    original(self)
    # A LoRA job has no reference models of its own, so the two lists can differ in length.
    for reference, policy in zip(self.ref_models, self.unwrapped_models, strict=False):
        match_policy(reference, policy)


@PATCH.first_of(optional=True).wraps(*TEACHER_LOADERS)
def place_the_teacher(original: Original[None], self: Trainer) -> None:
    """Move the teacher to the device, unless the job has no local teacher or keeps it on the CPU on purpose."""
    original(self)
    if getattr(self, 'teacher_models', None) and not self.offload_teacher_model:
        for teacher in self.teacher_models:
            teacher.to(get_device())


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='Full DPO or KTO training in bf16 or fp16 on MindSpeed',
        consequence="The reference keeps its norms in fp32, and so rounds differently from the policy. DPO's first "
        'loss is close to 0.6931, but not equal to it.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="the data types of this job's reference model",
    )
)
def reference_keeps_fp32_tensors(job: JobFacts) -> str | Possibly | None:
    if job['rlhf_type'] not in ('dpo', 'kto') or job.is_lora or not job.is_16_bit or job['reference_free']:
        return None

    reward = None
    if not job.had_on(PATCH.name) and not job.is_resume:
        step = launch_log.first_step(job.outputs.folder)
        reward = step.number('rewards/chosen') if step else None
    if reward == 0:
        return None
    if job['use_flash_attn'] or job.releases.recorded.get('mindspeed'):  # ms-swift sets that flag on MindSpeed.
        return 'The job has a reference model in half precision, on MindSpeed.'
    if reward is not None and abs(reward) < _MAX_REWARD_FROM_ROUNDING:
        return Possibly(
            f'The first reward of the chosen responses is {reward:.2g}, and not 0. Kernels that are not deterministic '
            'give such a value too.'
        )
    return None
