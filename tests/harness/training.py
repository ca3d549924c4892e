"""Train with upstream's own entry points on forked ranks, and read what they logged."""

import json
from dataclasses import dataclass
from pathlib import Path

from swift_guard.patches import PATCHES
from swift_guard.preflight.rehearsal.ranks import skip_charts
from tests.harness.ranks import Job, run_ranks

OFFLINE = {'check_model': False, 'use_hf': True, 'report_to': 'tensorboard'}
FP32 = {'torch_dtype': 'float32', 'bf16': False, 'fp16': False}
BF16 = {'torch_dtype': 'bfloat16', 'bf16': True, 'fp16': False}
# Five steps that transformers can repeat exactly. Fused cross-entropy would round its gradient to bf16.
EXACT = {
    **OFFLINE,
    **FP32,
    'cross_entropy_loss_fusion': False,
    'train_iters': 5,
    'global_batch_size': 4,
    'micro_batch_size': 2,
    'lr': 1e-3,
    'lr_decay_style': 'constant',
    'dataset_shuffle': False,
    'train_dataloader_shuffle': False,
    'max_length': 256,
    'logging_steps': 1,
    'dataloader_num_workers': 0,
    'add_version': False,
    'no_save_optim': True,
    'no_save_rng': True,
}
RESUMABLE = {'no_save_optim': False, 'no_save_rng': False}

# Environments that turn on an option, or that use the GPU with the portable kernels.
LEAN = {'SWIFT_GUARD_LEAN_HEAD': '1'}
PRECOMPUTED = {'SWIFT_GUARD_PRECOMPUTE_REFERENCE': '1'}
BALANCED = {'SWIFT_GUARD_BALANCE': '1'}
SHARED = {'SWIFT_GUARD_SHARE_PREFIX': '1'}
KEPT = {'SWIFT_GUARD_KEEP_ACTIVATIONS': 'auto'}
FAST = {'SWIFT_GUARD_FAST': '1'}
ON_GPU = {'SWIFT_GUARD_DEVICE': 'auto', 'SWIFT_GUARD_KERNELS': 'torch'}

# Flags for the optimizer.
FSDP = {'use_megatron_fsdp': True}
PRECISION_AWARE = {'use_precision_aware_optimizer': True}
RESHARDABLE = {'dist_ckpt_optim_fully_reshardable': True}
OFFLOAD = {'optimizer_cpu_offload': True, 'optimizer_offload_fraction': 0.5}


def argv(flags):
    """Return the flags as the words of a command line. Flags whose value is None are left out."""
    words = []
    for name, value in flags.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f'--{name}', *(str(each).lower() if isinstance(each, bool) else str(each) for each in values)]
    return words


def megatron_main(flags, *setups):
    """Run the setups, and then train in this rank. Return the result of the first setup that has one."""
    import swift.megatron

    skip_charts()
    reporters = [setup() for setup in setups]
    command = swift.megatron.megatron_rlhf_main if 'rlhf_type' in flags else swift.megatron.megatron_sft_main
    command(argv(flags))
    return next((report() for report in reporters if report), None)


def logged_steps(output_dir):
    """Return the lines of logging.jsonl that belong to training steps."""
    rows = [json.loads(line) for line in Path(output_dir, 'logging.jsonl').read_text().splitlines()]
    return [row for row in rows if 'loss' in row]


@dataclass
class Run:
    """A job and its output folder."""

    job: Job
    output_dir: Path

    def metric(self, name):
        """Assert that the job succeeded, and return a logged value for each step."""
        self.job.succeeded()
        return [step[name] for step in logged_steps(self.output_dir)]

    @property
    def losses(self):
        """The loss of each step."""
        return self.metric('loss')

    @property
    def record(self):
        """The content of swift_guard.json."""
        return json.loads((self.output_dir / 'swift_guard.json').read_text())

    @property
    def timeline(self):
        """The events in swift_guard_timeline.jsonl."""
        lines = (self.output_dir / 'swift_guard_timeline.jsonl').read_text().splitlines()
        return [json.loads(line) for line in lines if line]

    def checkpoint(self, step):
        """Assert that the job succeeded, and return the folder of this step's checkpoint."""
        self.job.succeeded()
        return self.output_dir / f'checkpoint-{step}'


def train(flags, output_dir, *setups, **job_options):
    """Run `megatron sft`, or `megatron rlhf` if there is an `rlhf_type`, on forked ranks. Return the finished `Run`.

    `job_options` are those of `ranks.Job`, such as `ranks`, `nodes` and `env`, and `timeout`.
    """
    job = run_ranks(megatron_main, {**flags, 'output_dir': output_dir}, *setups, **job_options)
    return Run(job, Path(output_dir))


def resume_flags(flags, checkpoint):
    """Return the flags that resume this job from the checkpoint."""
    source = 'mcore_adapter' if flags.get('tuner_type') == 'lora' else 'mcore_model'
    return {**flags, source: checkpoint, 'finetune': False}


def has_fault(patch):
    """Return whether the installed upstream has this patch's fault."""
    return next(each for each in PATCHES if each.name == patch).has_fault()


def patches_on():
    """Return the sorted names of the patches that are on in this process."""
    return sorted(patch.name for patch in PATCHES if patch.is_on())


def as_unpatched():
    """Return the environment that comes closest to unpatched ms-swift and still works with the installed releases.

    Every patch is off, except those without which ms-swift cannot be imported or cannot train in fp32.
    """
    kept = [patch for patch in PATCHES if patch.has_fault() and (patch.restores or patch.name == 'fp32-model-access')]
    return without(*(patch.name for patch in PATCHES if patch not in kept)) if kept else without('all')


def without(*patches):
    """Return the environment that switches these patches off."""
    return {'SWIFT_GUARD_DISABLE': ','.join(patches)}
