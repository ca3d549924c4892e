"""side-files: save the base model's generation settings with a model, and the base model's path with an adapter.

Upstream: the bridge writes the weights itself, and then calls ms-swift's `save_checkpoint` without a model, for the
tokenizer. PEFT takes an adapter's `base_model_name_or_path` from an attribute that a Megatron model does not have.

Problem: only a model's `save_pretrained` would write generation_config.json. Without that file, transformers and vLLM
lose the base model's stop tokens and sampling settings. `AutoPeftModel` cannot load an adapter that names no base.

Fix: copy generation_config.json from the base model, and write the base model's folder into the adapter's config.
"""

import shutil
from pathlib import Path
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.log import logger
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Arguments, Model, Original, T

PATCH = Patch(
    group='results',
    fault="A saved model lacks the base model's `generation_config.json`, so it is served with other stop tokens and "
    "sampling settings. A saved adapter's `base_model_name_or_path` is null.",
    retire_when='ms-swift saves the generation config, and names the base model in an adapter.',
)

_GENERATION_CONFIG = 'generation_config.json'


@PATCH.wraps('swift.model.utils:save_checkpoint')
def copy_generation_config(
    original: Original[T], model: object, processor: object, output_dir: str, *args: object, **kwargs: Any
) -> T:
    result = original(model, processor, output_dir, *args, **kwargs)
    target = Path(output_dir, _GENERATION_CONFIG)
    if model is not None or target.exists():
        return result

    for model_dir in kwargs.get('model_dirs') or []:
        source = Path(model_dir, _GENERATION_CONFIG)
        try:
            if source.is_file():
                shutil.copyfile(source, target)
                break
        except OSError as error:
            logger.warning(f'Cannot copy {source} to {output_dir}: {error}. Copy it before you serve the model.')
    return result


@PATCH.wraps('swift.megatron.utils.utils:prepare_adapter')
def name_base_model(original: Original[Model], args: Arguments, model: Model) -> Model:
    adapted = original(args, model)
    for lora_config in getattr(adapted, 'peft_config', {}).values():
        if not lora_config.base_model_name_or_path:
            lora_config.base_model_name_or_path = _base_folder(args)
    return adapted


def _base_folder(args: Arguments) -> str | None:
    """Return the folder from which transformers can load the adapter's base, or None if there may be none."""
    if not args.mcore_model:
        return args.model_dir
    # The weights come from --mcore_model, and may have been trained since they were converted from --model.
    folder = Path(args.mcore_model).absolute()
    if (folder / 'config.json').is_file() and any(folder.glob('model*.safetensors')):
        return str(folder)
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='Any saved or exported model that generates text',
        consequence="The base model's `generation_config.json` is missing, so the model is served with other stop "
        'tokens and sampling settings.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='Copy that file from the base model.',
        corrects="the generation settings of this job's saved model",
        also_in_exports=True,
    )
)
def generation_config_missing(job: JobFacts) -> str | None:
    if job['task_type'] not in (None, 'causal_lm'):
        return None
    would_be_lost = f'The base model has a {_GENERATION_CONFIG}.'
    if job.outputs.folder is None:
        saves_a_model = job['save_safetensors'] and (job['tuner_type'] == 'full' or job['merge_lora'])
        if saves_a_model and job.model.base and job.model.base.has(_GENERATION_CONFIG):
            return would_be_lost
        return None

    saved_model = job.outputs.model
    if saved_model is None or not saved_model.has('config.json'):  # An unfinished save has no side files at all.
        return None
    if saved_model.has(_GENERATION_CONFIG):
        return would_be_lost if job.had_on(PATCH.name) else None

    evidence = f'{saved_model.path.name:.100} has no {_GENERATION_CONFIG}'
    base = job.model.base
    if base and base.has(_GENERATION_CONFIG):
        return f'{evidence}, but the base model has one.'
    if base or job.had_on(PATCH.name):  # There was nothing to copy.
        return None
    return f'{evidence}. This applies if the base model has one, as most do.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='Any saved adapter',
        consequence="The adapter's `base_model_name_or_path` is null, so `AutoPeftModel` cannot load the adapter.",
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice="Write the base model's path into `adapter_config.json`, or name the base model when you load the "
        'adapter.',
        corrects="the base model's path in this job's adapter",
        also_in_exports=True,
    )
)
def adapter_names_no_base_model(job: JobFacts) -> str | None:
    if job['tuner_type'] != 'lora':
        return None
    if job.outputs.folder is None:
        mcore_base = job.folder_in('mcore_model')
        has_loadable_base = mcore_base is None or mcore_base.is_model
        return 'The job saves an adapter.' if job['save_safetensors'] and has_loadable_base else None

    adapter = job.outputs.adapter
    if adapter is None or not adapter.adapter_config:
        return None
    if adapter.adapter_config.get('base_model_name_or_path'):
        return 'The job saves an adapter.' if job.had_on(PATCH.name) else None
    if job.had_on(PATCH.name) and job['mcore_model']:  # There is no base model that transformers could load.
        return None
    return f'base_model_name_or_path is null in the adapter_config.json of {adapter.path.name:.100}.'
