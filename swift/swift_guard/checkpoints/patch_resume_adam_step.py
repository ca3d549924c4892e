"""resume-adam-step: keep Adam's step count right after a resume with `--optimizer_cpu_offload`.

Upstream: Adam divides its two moments by 1 - beta^t to correct their bias, where t is the step count. The offloading
optimizer has one Adam on the host, which stores t with each parameter, and one on the device, which stores t in each
parameter group. `DistributedOptimizer.load_state_dict` restores t for both.

Problem: (1) `_set_main_param_and_optimizer_states` then overwrites the host's t with a value that is left over from
setting up the state, so the count restarts. (2) The restored t also stays in the offloading optimizer's own groups,
which are copied over the device's groups before every step, so that count stands still. The bias correction is then
wrong, and the updates have the wrong size.

Fix: (1) Keep the restored t. (2) Remove t from the offloading optimizer's own groups after loading.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import offload_optimizer
from swift_guard.checkpoints.resume_facts import resume_with_optimizer
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors

_OPTIMIZER = 'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer'

PATCH = Patch(
    group='results',
    fault="After a resume with `--optimizer_cpu_offload`, Adam's step count restarts on the host and stops increasing "
    'on the device, so the updates have the wrong size.',
    report='https://github.com/NovaSky-AI/SkyRL/pull/1403',
    retire_when='megatron-core restores the step count on both the host and the device.',
    changes_numbers='With offload, the size of the updates after a resume.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_OPTIMIZER: '_set_main_param_and_optimizer_states'},
    needs={_OPTIMIZER: 'model_param_group_index_map'},
)


@PATCH.wraps(f'{_OPTIMIZER}._set_main_param_and_optimizer_states')
def keep_restored_step(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    """Replace the step in `tensors`, which is not from the checkpoint, with the step that is already restored."""
    if offload_optimizer.is_offloading(self.optimizer):
        group_index, index_in_group = self.model_param_group_index_map[model_param]
        shard = self.optimizer.param_groups[group_index]['params'][index_in_group]
        restored = self.optimizer.state[shard]
        if 'step' in restored:
            tensors = {**tensors, 'step': restored['step']}
    original(self, model_param, tensors)


@PATCH.acts(events.LOAD.after)
def remove_step_from_outer_groups(call: events.TrainerCall) -> None:
    """Remove `step` from the offloading optimizer's parameter groups, so that the device's Adam keeps counting.

    The groups of the device's Adam have received the restored step count by now.
    """
    trainer = call.trainer
    for optimizer in offload_optimizer.find_all(trainer.optimizer):
        for group in optimizer.param_groups:
            group.pop('step', None)


@PATCH.detects(
    WrongResult(
        topic=Topic.OFFLOADING,
        when='A resume of the optimizer state with `--optimizer_cpu_offload`',
        consequence="Adam's step count restarts or stands still, so the updates have the wrong size.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again. With the default betas, the effect '
        'of a restarted count fades within about 100 steps.',
        corrects="Adam's step count after this job's resume",
    )
)
def adam_step_count_lost(job: JobFacts) -> str | None:
    if not job['optimizer_cpu_offload'] or job['optimizer'] == 'sgd':
        return None
    resume = resume_with_optimizer(job)
    if resume is None:
        return None
    # Any other resume with offloading crashes before its first step.
    can_load = (job.is_16_bit and job['use_precision_aware_optimizer']) or job.had_on('offload-checkpoint')
    if not can_load and not resume.steps:
        return None
    return f'The job resumes {resume.name} with its optimizer state, and with --optimizer_cpu_offload true.'
