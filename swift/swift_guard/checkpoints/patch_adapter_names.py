"""adapter-names: name an adapter's tensors after the modules of the model in transformers.

Upstream: transformers 4.52 moved the modules of Qwen2-VL, Qwen2.5-VL and InternVL, and their checkpoints kept the old
names. The bridge converts to the old names whenever it saves, also for an adapter.

Problem: PEFT looks up an adapter's names among the model's modules. On transformers 5, it finds none of the LoRA of
Qwen2-VL and Qwen2.5-VL, so the served model is the untrained one. For InternVL, it converts only the names of the
language model's LoRA, and not those of the vision tower, of biases or of `--modules_to_save`.

Fix: do not convert the names of a saved adapter. The bridge loads both kinds of names, also without swift-guard.
"""

from collections.abc import Iterator
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts, skipped_lora
from swift_guard.patching import MCORE_BRIDGE, Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.upstream import BRIDGE, Model, Original, T

PATCH = Patch(
    group='results',
    fault='On transformers 5, PEFT skips all of the LoRA in an adapter of Qwen2-VL or Qwen2.5-VL. In an adapter of '
    'InternVL, it does not find the vision tower, the biases and the modules of `--modules_to_save`.',
    retire_when="mcore-bridge saves an adapter with the names of the model's modules.",
    contract={'export_weights': "For a saved adapter of these models, the names are those of transformers' modules."},
    changes_numbers='PEFT loads all of a saved adapter of these models.',
    versions=MCORE_BRIDGE,
    libraries=(Versions('transformers', '4.52'),),
    swaps={BRIDGE: 'hf_state_dict_mapping'},
    needs={BRIDGE: 'model_type'},
)

# A plugin's bridge may use the mapping the other way round, so that only the converted names are those of its modules.
_MODEL_TYPES = ('qwen2_vl', 'qwen2_5_vl', 'internvl')


@PATCH.wraps(f'{BRIDGE}.export_weights')
def keep_the_names_of_the_modules(
    original: Original[Iterator[T]], self: Any, mg_models: list[Model], *args: object, **options: object
) -> Iterator[T]:
    """Yield a saved adapter's tensors with unconverted names. What is sent to a rollout engine stays as it is."""
    is_saving_adapter = options.get('peft_format') and options.get('_is_saving')
    if not is_saving_adapter or self.model_type not in _MODEL_TYPES:
        yield from original(self, mg_models, *args, **options)
        return
    with swapped(self, hf_state_dict_mapping={}):
        yield from original(self, mg_models, *args, **options)


def _with_affected_files(job: JobFacts, evidence: str | None) -> str | Possibly | None:
    if not evidence or not lora_facts.has_adapter(job):
        return None
    return skipped_lora.on_current_releases(job, f'{evidence} {lora_facts.affected_files(job)}')


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='An adapter of Qwen2-VL or Qwen2.5-VL, loaded by PEFT on transformers 5',
        consequence='PEFT skips all of the LoRA, so the loaded model is the untrained one.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=skipped_lora.ADVICE,
        corrects="the tensors' names in this job's adapter",
        also_in_exports=True,
    )
)
def peft_skips_qwen2_vl_adapter(job: JobFacts) -> str | Possibly | None:
    if job['tuner_type'] != 'lora':
        return None
    return _with_affected_files(job, skipped_lora.old_qwen2_vl_names(job, as_saved=not job.had_on(PATCH.name)))


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when="An adapter of InternVL with more than the language model's LoRA, loaded by PEFT on transformers 5",
        consequence='PEFT does not find the LoRA of the vision tower and the projector, the biases of `--lora_bias '
        'all`, or the modules of `--modules_to_save`.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice=skipped_lora.ADVICE,
        corrects="the tensors' names in this job's adapter",
        also_in_exports=True,
    )
)
def peft_skips_parts_of_internvl_adapter(job: JobFacts) -> str | Possibly | None:
    if job['tuner_type'] != 'lora':
        return None
    return _with_affected_files(job, skipped_lora.old_internvl_names(job, as_saved=not job.had_on(PATCH.name)))
