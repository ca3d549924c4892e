"""speech-weights: keep an Omni model's speech generator in a model that is saved after `--mcore_model`.

Upstream: Megatron does not build the modules that generate speech, such as Qwen-Omni's talker. The bridge keeps their
tensors when it loads safetensors, in `_convert_pre_process`, and adds them to each save.

Problem: a job or an export that starts from `--mcore_model` loads no safetensors. The model that it saves lacks those
tensors, and transformers initialises them at random.

Fix: before such a save, read the tensors from the base model's folder. Warn if that folder has no weights.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.models.evidence import jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.upstream import BRIDGE, Model, Original, Tensors, mcore_bridge

PATCH = Patch(
    group='results',
    fault='After `--mcore_model`, a saved Qwen2.5-Omni or Qwen3-Omni lacks the modules that generate speech, and '
    'transformers initialises them at random.',
    retire_when='mcore-bridge reads those tensors from the base model when it saves.',
    changes_numbers="An Omni model that is saved after `--mcore_model` has the base model's speech generator.",
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_convert_pre_process'},
    needs={
        BRIDGE: 'config is_multimodal _is_saving _peft_format _generator_sd',
        'mcore_bridge.utils.safetensors': 'SafetensorLazyLoader',
    },
)

# This release keeps no speech generator, whatever it has loaded.
_NEVER_KEEPS_GENERATOR = Versions('ms-swift', below='4.1')


@PATCH.wraps(f'{BRIDGE}._convert_pre_process')
def add_speech_generator(
    original: Original[Tensors], self: Any, mg_model: Model, hf_state_dict: Tensors, hf_prefix: str, to_mcore: bool
) -> Tensors:
    """Give the bridge the generator's tensors before a save, unless it has loaded them."""
    is_saving_model = not to_mcore and self._is_saving and not self._peft_format
    if is_saving_model and self.is_multimodal and is_rank_zero() and not hasattr(self, '_generator_sd'):
        prefixes = getattr(self.config.model_meta.visual_cls, '_generator', None)
        if prefixes:
            self._generator_sd = _read_generator(self.config.hf_config.name_or_path, tuple(prefixes))
    return original(self, mg_model, hf_state_dict, hf_prefix, to_mcore)


def _read_generator(folder: str, prefixes: tuple[str, ...]) -> Tensors:
    """Return the tensors of the model in `folder` whose names start with one of the prefixes."""
    with mcore_bridge.utils.safetensors.SafetensorLazyLoader(folder) as loader:
        saved = loader.get_state_dict()
        try:
            generator = {name: lazy.load() for name, lazy in saved.items() if name.startswith(prefixes)}
        except FileNotFoundError:  # The index was downloaded without the weights.
            saved = {}
    if saved:
        return generator

    warn_once(
        f'The saved model lacks the modules that generate speech ({", ".join(prefixes)}), because {folder} has no '
        'safetensors weights to copy them from. To keep them, also pass --model with the complete base model.'
    )
    return {}


def _has_talker(folder: SavedFolder) -> bool:
    return any(name.startswith('talker.') for name in folder.tensor_names)


def _base_can_speak(job: JobFacts) -> bool:
    """Return whether the base model has a speech generator. Qwen3-Omni's Thinking and Captioner models have none."""
    base = jobs.base_weights(job)
    if base:
        return _has_talker(base)
    return job.model.config.get('enable_audio_output') is not False


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Qwen2.5-Omni or Qwen3-Omni with `--mcore_model`, or on ms-swift 4.0',
        consequence='The saved model lacks the modules that generate speech, and transformers initialises them at '
        'random. Its text output is intact.',
        severity=Severity.MODERATE,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Run `megatron export --mcore_model FOLDER --model BASE_MODEL --to_hf true`, or copy the `talker`, '
        '`token2wav` and `code2wav` tensors from the base model.',
        corrects="the speech generator in this job's saves",
        also_in_exports=True,
    )
)
def speech_generator_not_saved(job: JobFacts) -> str | None:
    if not jobs.has_model(job, 'qwen2_5_omni', 'qwen3_omni_moe') or job['language_model_only']:
        return None
    if not jobs.saves_model(job) or not _base_can_speak(job):
        return None

    saved = job.outputs.model
    if saved and not job.had_on(PATCH.name):
        if _has_talker(saved):
            return None
        return f'{saved.path.name} has no tensor of the talker.'
    if job['save_missing_weights']:
        return None
    if job['mcore_model']:
        return 'The job starts from --mcore_model, and saves an Omni model as safetensors.'
    if job.releases.within(_NEVER_KEEPS_GENERATOR):
        return 'The job saves an Omni model as safetensors on ms-swift 4.0.'
    return None
