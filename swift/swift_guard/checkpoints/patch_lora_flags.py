"""lora-flags: warn that `--lora_dropout` and `--use_rslora` are ignored, or apply them on request.

Upstream: mcore-bridge's `LoraParallelLinear.__init__` expects both options as keyword arguments. From 0.19 on, PEFT
passes only its config object, so the layer uses its defaults: no dropout and no rsLoRA.

Problem: the saved adapter's config still lists both options. With rsLoRA, PEFT then scales the adapter by
alpha / sqrt(rank), although it was trained with alpha / rank. The loaded model differs from the trained one.

Fix: warn by default, because applying the options would change the results of existing jobs. With
SWIFT_GUARD_LORA_FLAGS=apply, pass both options from the config to the layer.
"""

from typing import Any

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.log import logger
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.upstream import TRAINER, Arguments, Model, Original, Trainer

PATCH = Patch(
    group='results',
    fault="Megatron's LoRA layers ignore `--lora_dropout` and `--use_rslora`, but the saved adapter lists both. So "
    'PEFT loads an rsLoRA adapter with another scale than it was trained with. This patch warns, and applies both '
    'flags with `SWIFT_GUARD_LORA_FLAGS=apply`.',
    retire_when="mcore-bridge reads both options from PEFT's config.",
    changes_numbers='With `SWIFT_GUARD_LORA_FLAGS=apply`, LoRA gets its dropout and its rsLoRA scale.',
    tuned_by=(settings.LORA_FLAGS,),
    versions=Versions('mcore-bridge', '1.0', '1.8'),
    fault_in={'mcore_bridge.tuners.lora:LoraParallelLinear': '__init__'},
)

# Earlier releases pass each option to the layer by name, and the layer uses them.
_PEFT_THAT_PASSES_ONLY_CONFIG = Versions('peft', '0.19')


@PATCH.wraps('mcore_bridge.tuners.lora:LoraParallelLinear.__init__')
def pass_options_from_config(original: Original[None], self: Model, *args: object, **kwargs: Any) -> None:
    lora_config = kwargs.get('config')
    if settings.LORA_FLAGS.get() == 'apply' and lora_config:
        kwargs.update(lora_dropout=lora_config.lora_dropout, use_rslora=lora_config.use_rslora)
    original(self, *args, **kwargs)


@PATCH.wraps(f'{TRAINER}.prepare_model')
def warn_before_building_model(original: Original[None], self: Trainer) -> None:
    flags_are_ignored = _PEFT_THAT_PASSES_ONLY_CONFIG.match() and settings.LORA_FLAGS.get() == 'warn'
    if flags_are_ignored and self.args.tuner_type != 'full' and is_rank_zero():
        _warn_of_ignored_flags(self.args)
    original(self)


def _warn_of_ignored_flags(args: Arguments) -> None:
    """Log one warning that names the ignored flags, if this job uses any."""
    ignored = []
    consequence = ''
    # `--lora_dropout` is 0.05 by default. A user who never set it has nothing to correct.
    if args.lora_dropout and 'lora_dropout' in given.flags:
        ignored.append(f'--lora_dropout {args.lora_dropout}')
    # A loaded adapter can turn rsLoRA on too, and its scale is then wrong whether or not the command names the flag.
    if args.use_rslora:
        ignored.append('--use_rslora true')
        consequence = ' PEFT will load the adapter with another scale than it was trained with.'
    if ignored:
        logger.warning(
            f"Megatron's LoRA layers ignore {' and '.join(ignored)}.{consequence} Set SWIFT_GUARD_LORA_FLAGS=apply to "
            'make the layers use these flags, which changes the training results.'
        )


_DEFAULT_DROPOUT = 0.05  # of `--lora_dropout`, in ms-swift 4.0 to 4.6


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--use_rslora true` with PEFT 0.19 or newer, and a saved adapter',
        consequence="The adapter's config lists rsLoRA, which training ignores. PEFT therefore loads the adapter with "
        'too large a scale, and the loaded model is not the trained one.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='First set `use_rslora` to false in the `adapter_config.json` and the `args.json` of the checkpoint. '
        'The adapter then loads as it was trained, so only a model that `swift export` has merged needs a new export. '
        "A vision tower's LoRA does train with rsLoRA, so merge such an adapter with `megatron export` and no edit.",
        corrects="the scale of this job's adapter in PEFT",
        only_with=(settings.LORA_FLAGS, 'apply'),
    )
)
def adapter_has_wrong_scale(job: JobFacts) -> str | None:
    if job['tuner_type'] != 'lora':
        return None
    adapter = job.outputs.adapter
    lists_rslora = job['use_rslora']
    if adapter:
        lists_rslora = adapter.adapter_config.get('use_rslora', lists_rslora)
    if not lists_rslora or _has_rank_one(job):
        return None
    files = lora_facts.affected_files(job)
    if not files or not job.releases.within(_PEFT_THAT_PASSES_ONLY_CONFIG):
        return None
    return f"`use_rslora` is true, so PEFT's scale is sqrt({job['lora_rank']!s:.10}) times the trained one. {files}"


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--use_rslora true` with PEFT 0.19 or newer',
        consequence='Training ignores the flag, and scales LoRA by alpha / rank and not by alpha / sqrt(rank). An '
        'rsLoRA adapter that the job starts from gets that smaller scale too.',
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='To train with rsLoRA, start a new run with `SWIFT_GUARD_LORA_FLAGS=apply`.',
        corrects="this job's rsLoRA scale",
        only_with=(settings.LORA_FLAGS, 'apply'),
    )
)
def rslora_ignored(job: JobFacts) -> str | None:
    if not job['use_rslora'] or not job.is_lora or job.is_export or _has_rank_one(job):
        return None
    if not job.releases.within(_PEFT_THAT_PASSES_ONLY_CONFIG):
        return None
    return f'The job has --use_rslora true and --lora_rank {job["lora_rank"]!s:.10}.'


def _has_rank_one(job: JobFacts) -> bool:
    """Return whether the scale is the same with and without rsLoRA."""
    return job['lora_rank'] == 1


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='A `--lora_dropout` above 0, as by default, with PEFT 0.19 or newer',
        consequence='LoRA is trained without dropout.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='To train with dropout, set `SWIFT_GUARD_LORA_FLAGS=apply`.',
        corrects="this job's LoRA dropout",
        only_with=(settings.LORA_FLAGS, 'apply'),
    )
)
def dropout_ignored(job: JobFacts) -> str | None:
    dropout = job['lora_dropout']
    if not job.is_lora or not dropout or job.is_export:
        return None
    # A job with the patch has already warned if its command named the default. Other such jobs have nothing to correct.
    only_warns = job.had_on(PATCH.name) and job.setting(settings.LORA_FLAGS.name) != 'apply'
    if dropout == _DEFAULT_DROPOUT and only_warns:
        return None
    if not job.releases.within(_PEFT_THAT_PASSES_ONLY_CONFIG):
        return None
    if dropout == _DEFAULT_DROPOUT:
        return f'The job has --lora_dropout {dropout}, which is the default.'
    return f'The job has --lora_dropout {dropout!s:.20}.'
