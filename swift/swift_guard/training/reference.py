"""Choose the reference model of a DPO or KTO run, and find it again after a resume.

The reference is the model that training started from, unless a flag names another one. Start reading at `resolve`.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json, sample, write_json
from swift_guard.upstream import Flags, Json

METHODS = ('dpo', 'kto')  # The values of --rlhf_type that these patches handle.
FILE_NAME = 'swift_guard_reference.json'
FORMAT_VERSION = 1
MAX_RESUMES = 1000  # The longest chain of resumed checkpoints that is followed. The limit ends a circular chain.

# Each flag that loads the policy -> the flag that loads the same weights as the reference. The first one set wins.
_FULL_TRAINING_FLAGS = {'mcore_model': 'mcore_ref_model', 'model': 'ref_model'}
_LORA_FLAGS = {'mcore_adapter': 'mcore_ref_adapter', 'adapters': 'ref_adapters'}

_MAX_FINGERPRINT_FILES = 8
_REMEDY = (
    'Name the reference model with --ref_model or --mcore_ref_model, or for LoRA with --ref_adapters or '
    '--mcore_ref_adapter.'
)


@dataclass(frozen=True)
class Reference:
    """Where a reference model's weights are, and which flag loads them."""

    flag: str | None  # None stands for the base model of a LoRA run, with its adapter switched off.
    path: str
    fingerprint: str | None = field(default=None, compare=False)

    @classmethod
    def at(cls, flag: str | None, path: str) -> 'Reference':
        """Return the reference at this path, with a fingerprint if the path is a local folder."""
        if not os.path.isdir(path):
            return cls(flag, path)  # The path is a model's name on a hub.
        return cls(flag, os.path.realpath(path), _fingerprint(Path(path)))

    def __str__(self) -> str:
        kind = f'--{self.flag}' if self.flag else 'the base model'
        if self.fingerprint:
            return f'{kind} {self.path} (weights fingerprint {self.fingerprint})'
        return f'{kind} {self.path}'

    def save(self, checkpoint: Path) -> None:
        """Record this reference in a checkpoint's folder."""
        write_json(checkpoint / FILE_NAME, {'format_version': FORMAT_VERSION, **asdict(self)})


def resolve(flags: Flags) -> Reference:
    """Return the reference model of the job that has these flags.

    A resumed job must use the reference of the run that began the training. A checkpoint that swift-guard saved records
    that reference. For one that unpatched ms-swift saved, the question is asked again with the flags in its args.json,
    until a run is reached that was not resumed.
    """
    is_lora = flags['tuner_type'] != 'full'
    for _ in range(MAX_RESUMES):
        explicit = named_by_flags(flags)
        if explicit:
            _require_folder(explicit)
            return explicit

        policy = initial_policy(flags)
        _require_folder(policy)
        if flags['finetune']:  # This run is not a resume.
            return policy
        earlier_flags = _read_intact_json(Path(policy.path, 'args.json'))
        if earlier_flags.get('rlhf_type') not in METHODS:  # DPO or KTO began with this run.
            return policy

        if policy.flag is None or (earlier_flags['tuner_type'] != 'full') != is_lora:
            raise SwiftGuardError(
                f'{policy.path} holds merged weights, or was trained with another --tuner_type, so a resume cannot '
                'restore its reference model. Resume from the adapter checkpoint, or pass --finetune true to start a '
                'new run from these weights.'
            )
        saved = _read_intact_json(Path(policy.path, FILE_NAME))
        if saved:
            return _from_saved(saved, policy.path)

        flags = earlier_flags
        # A relative --model was relative to that run's working directory, so prefer the folder that it resolved to.
        if os.path.isdir(earlier_flags['model_dir']):
            flags = {**earlier_flags, 'model': earlier_flags['model_dir']}

    raise SwiftGuardError(
        'Cannot find the reference model, because the run that began the training was not found. The args.json files '
        f'of the checkpoints lead back through more than {MAX_RESUMES} resumes, or form a loop. {_REMEDY}'
    )


def named_by_flags(flags: Flags) -> Reference | None:
    """Return the reference that a flag such as --ref_model names, or None if no flag names one."""
    for reference_flag in _policy_to_reference_flags(flags).values():
        path = _path_in(flags, reference_flag)
        if path:
            return Reference.at(reference_flag, path)
    # With LoRA, upstream ignores the value of --ref_model and uses the base model. So that flag is how a user can ask
    # for the base model.
    if _path_in(flags, 'ref_model'):
        return _base_model(flags)
    return None


def initial_policy(flags: Flags) -> Reference:
    """Return the weights that this run starts with, described as a reference."""
    for policy_flag, reference_flag in _policy_to_reference_flags(flags).items():
        path = _path_in(flags, policy_flag)
        if path:
            return Reference.at(reference_flag, path)
    return _base_model(flags)


def find_damage(checkpoint: Path) -> str | None:
    """Return a reason if the checkpoint's record of its reference is unreadable or incomplete, and otherwise None."""
    saved = read_json(checkpoint / FILE_NAME)
    if saved is None:  # Unpatched ms-swift saves no such record.
        return None
    if saved.get('format_version', FORMAT_VERSION) != FORMAT_VERSION:
        return None  # A newer swift-guard may have saved it. Such a checkpoint is never skipped; `resolve` refuses it.
    if saved.keys() >= {'format_version', 'flag', 'path', 'fingerprint'}:
        return None
    return (
        f'its file {FILE_NAME} is damaged (the file is not needed if a flag such as --ref_model names the reference '
        'model)'
    )


def first_launch(flags: Flags) -> tuple[Flags, Path | None]:
    """Follow a job's resumes back to the launch that chose the reference, or as far as the checkpoints exist.

    Return that launch's flags, and the checkpoint that holds them. Unlike `resolve`, this function reads no weights,
    and accepts missing or damaged files.
    """
    checkpoint = None
    for _ in range(MAX_RESUMES):
        if flags.get('finetune') is not False or (checkpoint and named_weights(flags)):
            break
        path = Path(starting_weights(flags).path)
        earlier_flags = read_json(path / 'args.json') or {}
        if earlier_flags.get('rlhf_type') not in METHODS or path == checkpoint:
            break
        flags = earlier_flags
        checkpoint = path
    return flags, checkpoint


class Weights(NamedTuple):
    """A path, and the flag that holds it."""

    flag: str
    path: str

    def __str__(self) -> str:
        return f'--{self.flag} {self.path:.300}'


def named_weights(flags: Flags) -> Weights | None:
    """Return the flag that names the reference, like `named_by_flags`, but without reading the weights."""
    return _first_set(flags, [*_policy_to_reference_flags(flags).values(), 'ref_model'])


def starting_weights(flags: Flags) -> Weights:
    """Return the flag that loads the policy, like `initial_policy`, but without reading the weights."""
    return _first_set(flags, [*_policy_to_reference_flags(flags), 'mcore_model', 'model']) or Weights('model', '')


def _first_set(flags: Flags, names: list[str]) -> Weights | None:
    for name in names:
        path = _path_in(flags, name)
        if path:
            return Weights(name, path)
    return None


def _policy_to_reference_flags(flags: Flags) -> dict[str, str]:
    if flags.get('tuner_type', 'full') == 'full':
        return _FULL_TRAINING_FLAGS
    return _LORA_FLAGS


def _base_model(flags: Flags) -> Reference:
    return Reference.at(None, _path_in(flags, 'mcore_model') or _path_in(flags, 'model'))


def _path_in(flags: Flags, name: str) -> str:
    """Return the path that a flag holds, or '' if the flag is not set. For a list of adapters, return the first."""
    value = flags.get(name)
    if value and isinstance(value, list):
        value = value[0]
    return value or ''


def _fingerprint(folder: Path) -> str:
    """Hash a few blocks of the weight files. That shows whether a folder was overwritten, without reading all of it."""
    files = sorted([*folder.glob('*.safetensors'), *folder.glob('iter_*/*.distcp')])
    digest = hashlib.sha256()
    for path in files[:_MAX_FINGERPRINT_FILES]:
        size = path.stat().st_size
        offsets = [size * quarter // 4 for quarter in range(4)]
        digest.update(sample(path, offsets))
    return digest.hexdigest()[:16]


def _read_intact_json(path: Path) -> Json:
    """Return the file's content, or an empty dict if there is no such file. Raise if the file is damaged."""
    content = read_json(path)
    if content == {}:
        raise SwiftGuardError(f'{path} is damaged, so the reference model is unknown. {_REMEDY}')
    return content or {}


def _require_folder(weights: Reference) -> None:
    """Raise if the weights should be in a local folder, and that folder is gone."""
    if weights.flag and os.path.isabs(weights.path) and not os.path.isdir(weights.path):
        raise SwiftGuardError(
            f'The reference model, or an earlier checkpoint that names it, no longer exists: {weights.path}. {_REMEDY}'
        )


def _from_saved(saved: Json, checkpoint: str) -> Reference:
    """Return the reference that a checkpoint has recorded. Raise if its weights are gone or have changed."""
    if saved.get('format_version') != FORMAT_VERSION:
        raise SwiftGuardError(
            f'{checkpoint}/{FILE_NAME} is damaged, or was written by a newer swift-guard. Restore the file, or upgrade '
            f'swift-guard. The file is not needed if a flag names the reference model. {_REMEDY}'
        )
    recorded = Reference.at(saved['flag'], saved['path'])
    _require_folder(recorded)
    if recorded.flag and recorded.fingerprint != saved['fingerprint']:
        raise SwiftGuardError(
            f'The reference model {recorded.path} has changed since {checkpoint} was saved, so the resumed run would '
            f'train against other weights. Restore the earlier weights, or choose the reference yourself. {_REMEDY}'
        )
    return recorded
