"""Which model a DPO or KTO run is measured against: the one that training started from, unless another is named."""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json, sample, write_json
from swift_guard.upstream import Flags, Json

METHODS = ('dpo', 'kto')
FILE_NAME = 'swift_guard_reference.json'
FORMAT_VERSION = 1
MAX_RESUMES = 1000

# Each flag that loads the policy, and the flag that loads the same weights as the reference. The first one set wins.
_FULL = {'mcore_model': 'mcore_ref_model', 'model': 'ref_model'}
_LORA = {'mcore_adapter': 'mcore_ref_adapter', 'adapters': 'ref_adapters'}
_NAME_IT = 'Name it with --ref_model or --mcore_ref_model, or for LoRA with --ref_adapters or --mcore_ref_adapter.'
_SAMPLED_FILES = 8


@dataclass(frozen=True)
class Reference:
    flag: str | None  # None: the base model of a LoRA run, with its adapter switched off
    path: str
    fingerprint: str | None = field(default=None, compare=False)

    @classmethod
    def at(cls, flag: str | None, path: str) -> 'Reference':
        if not os.path.isdir(path):
            return cls(flag, path)  # a hub name
        return cls(flag, os.path.realpath(path), _fingerprint(Path(path)))

    def __str__(self) -> str:
        kind = f'--{self.flag}' if self.flag else 'the base model'
        return f'{kind} {self.path}' + (f' (weights {self.fingerprint})' if self.fingerprint else '')

    def save(self, checkpoint: str) -> None:
        write_json(Path(checkpoint, FILE_NAME), {'format_version': FORMAT_VERSION, **asdict(self)})


def _fingerprint(folder: Path) -> str:
    """Samples of the weight files: enough to notice that a folder was overwritten, without reading it all."""
    patterns = ('*.safetensors', 'iter_*/*.distcp')
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))[:_SAMPLED_FILES]
    samples = (sample(path, (path.stat().st_size * quarter // 4 for quarter in range(4))) for path in files)
    return hashlib.sha256(b''.join(samples)).hexdigest()[:16]


def _undamaged(path: Path) -> Json:
    if (content := read_json(path)) == {}:
        raise SwiftGuardError(f'{path} is damaged, so the reference model is unknown. {_NAME_IT}')
    return content or {}


def _value(flags: Flags, name: str) -> str:
    value = flags.get(name)
    return (value[0] if value and isinstance(value, list) else value) or ''


def _flag_pairs(flags: Flags) -> dict[str, str]:
    return _FULL if flags['tuner_type'] == 'full' else _LORA


def _base(flags: Flags) -> Reference:
    return Reference.at(None, _value(flags, 'mcore_model') or _value(flags, 'model'))


def named(flags: Flags) -> Reference | None:
    for flag in _flag_pairs(flags).values():
        if path := _value(flags, flag):
            return Reference.at(flag, path)
    # With LoRA upstream ignores --ref_model and uses the base model, which is how a user can ask for that.
    return _base(flags) if _value(flags, 'ref_model') else None


def loaded_policy(flags: Flags) -> Reference:
    """The weights that this run starts with, as a reference."""
    for flag, reference_flag in _flag_pairs(flags).items():
        if path := _value(flags, flag):
            return Reference.at(reference_flag, path)
    return _base(flags)


def resolve(flags: Flags) -> Reference:
    """Follows resumed checkpoints back to the run that began the training. Stock's checkpoints work too."""
    lora = flags['tuner_type'] != 'full'
    for _ in range(MAX_RESUMES):
        if reference := named(flags):
            return _usable(reference)
        start = _usable(loaded_policy(flags))
        earlier = {} if flags['finetune'] else _undamaged(Path(start.path, 'args.json'))
        if earlier.get('rlhf_type') not in METHODS:
            return start
        if start.flag is None or (earlier['tuner_type'] != 'full') != lora:
            raise SwiftGuardError(
                f'{start.path} holds merged weights, or another --tuner_type, so it cannot be resumed against its '
                'reference model. Resume from the adapter checkpoint, or pass --finetune true to start anew from it.'
            )
        if saved := _undamaged(Path(start.path, FILE_NAME)):
            return _restored(saved, start.path)
        # A relative --model was relative to that run's folder.
        flags = {**earlier, 'model': earlier['model_dir']} if os.path.isdir(earlier['model_dir']) else earlier
    raise SwiftGuardError(f'The checkpoint was resumed over {MAX_RESUMES} times, or from itself. {_NAME_IT}')


def _usable(reference: Reference) -> Reference:
    if reference.flag and os.path.isabs(reference.path) and not os.path.isdir(reference.path):
        raise SwiftGuardError(f'The reference model, or the way to it, is gone: {reference.path}. {_NAME_IT}')
    return reference


def _restored(saved: Json, checkpoint: str) -> Reference:
    if saved.get('format_version') != FORMAT_VERSION:
        raise SwiftGuardError(
            f'{checkpoint}/{FILE_NAME} is damaged, or is from a newer swift-guard. Restore the file, or upgrade. '
            f'Or: {_NAME_IT}'
        )
    reference = _usable(Reference.at(saved['flag'], saved['path']))
    if reference.flag and reference.fingerprint != saved['fingerprint']:
        raise SwiftGuardError(f'The reference model {reference.path} has changed since {checkpoint}. {_NAME_IT}')
    return reference
