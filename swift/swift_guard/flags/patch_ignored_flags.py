"""ignored-flags: warn of each flag that the user gave and that has no effect on this job.

Upstream: `MegatronSftArguments` accepts the flags of every training method, and many flags that are meant for
transformers' models. `BaseMegatronTrainer._prepare_peft_model` applies lists of names, such as --freeze_parameters and
--target_modules, to whatever they match.

Problem: Megatron training never reads many of these flags, and reads others only in some jobs. A name that matches
nothing is passed over. The user gets no message, and the job does not do what its command says.

Fix: once the arguments are complete, log one warning for each such flag, with the reason from effects.py. Once the
model is built, log one warning for each name that matches nothing on any pipeline stage. The job is not changed.
"""

import contextlib
import os
import re
from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.flags import effects, name_lists
from swift_guard.flags.name_lists import ListedName
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import ARGUMENTS, TRAINER, Arguments, Model, Original, T, Trainer, later_flag, mpu

PATCH = Patch(
    group='convenience',
    fault='ms-swift accepts many flags and then ignores them, either always or in some jobs. This patch warns of each '
    'such flag that a command sets. [Flags](flags.md) lists them.',
    requires={'given-flags': 'it records which flags the user gave'},
    retire_when='ms-swift uses or rejects each of these flags.',
    needs={
        'mcore_bridge': 'ModelConfig',
        'megatron.core.optimizer': 'OptimizerConfig',
        # The rules in effects.py read these flags in lambdas, where `make docs` does not find them.
        ARGUMENTS: 'lr_decay_style manual_gc ref_model weight_decay_incr_style',
    },
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def check_flags(original: Original[None], self: Arguments) -> None:
    original(self)
    if is_rank_zero():
        _warn_of_ignored_flags(self)


@PATCH.observer
def _warn_of_ignored_flags(args: Arguments) -> None:
    if later_flag(args, 'skip_megatron_init'):
        return
    for warning in effects.warnings(given.not_default, args):
        logger.warning(warning)


@PATCH.observer
def _add_unmatched_names(args: Arguments, models: list[Model], unmatched: set[ListedName]) -> None:
    """Add to `unmatched` the names, in flags such as --target_modules, that match nothing on this pipeline stage.

    The result goes into an argument because a function under `PATCH.observer` cannot return a value.
    """
    with contextlib.suppress(re.error):  # upstream reports an invalid pattern itself
        unmatched.update(name_lists.find_unmatched(args, given.not_default, models))


@PATCH.wraps(f'{TRAINER}._prepare_peft_model')
def warn_of_unmatched_names(original: Original[T], self: Trainer, models: list[Model]) -> T:
    """Warn of each name, in flags such as --target_modules, that matches nothing on any pipeline stage."""
    unmatched: set[ListedName] = set()
    _add_unmatched_names(self.args, models, unmatched)
    # The collective is outside the observer, so every rank joins it even if its own search has failed.
    if self.args.pipeline_model_parallel_size > 1:
        of_each_stage = all_gather_objects(unmatched, mpu.get_pipeline_model_parallel_group())
        unmatched = unmatched.intersection(*of_each_stage)
    if is_rank_zero():
        for flag, name in sorted(unmatched):
            logger.warning(
                f'--{flag} {name} matches nothing in the model, so this name is ignored. '
                'Megatron names its modules differently from transformers. '
                'Use names such as decoder.layers.0.self_attention.linear_qkv, mlp.linear_fc1, '
                'embedding.word_embeddings and output_layer.'
            )
    return original(self, models)


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='DPO or KTO with LoRA, and a `--ref_model` other than `--model`',
        consequence='ms-swift does not load `--ref_model` in a LoRA job, so the reference is the base model.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Train again with `--ref_adapters`, or with `--tuner_type full`. If `--ref_model` holds the same '
        'weights as the base model, the run is correct.',
        corrects=None,
    )
)
def lora_ignores_ref_model(job: JobFacts) -> str | Possibly | None:
    named = job['ref_model']
    if job['rlhf_type'] not in ('dpo', 'kto') or not job.is_lora or not named or job['reference_free']:
        return None
    base_paths = [job[flag] for flag in ('model', 'model_dir', 'mcore_model') if job[flag]]
    if os.path.realpath(named) in map(os.path.realpath, base_paths):
        return None

    evidence = f'The job trains LoRA on --model {job["model"]!s:.300}, and has --ref_model {named:.300}.'
    has_same_name = Path(named).name == Path(job['model'] or '').name
    if has_same_name or job['mcore_model'] or job['ref_adapters'] or job['mcore_ref_adapter']:
        return Possibly(f'{evidence} The job is affected unless its reference has the same weights as that model.')
    return evidence
