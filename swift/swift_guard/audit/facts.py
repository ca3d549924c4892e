"""`JobFacts`: what a declaration of a wrong result can ask about a job."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from swift_guard.audit.model import ModelFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs, SavedFolder
from swift_guard.run import resume
from swift_guard.upstream import Flags, Json


@dataclass
class JobFacts:
    """One job, as its files describe it. A job that has not trained yet has flags and a model, but no outputs."""

    flags: Flags  # as in args.json, so with upstream's defaults filled in
    releases: Releases
    outputs: Outputs = field(default_factory=lambda: Outputs(None))
    record: Json = field(default_factory=dict)  # as in swift_guard.json. Empty for a job without swift-guard
    # True for the folder of an export, whose flags and record are those of the training that it came from.
    is_later_export: bool = False

    def __getitem__(self, flag: str) -> Any:
        """Return a flag's value, or None if the job's release of ms-swift has no such flag."""
        return self.flags.get(flag)

    @cached_property
    def model(self) -> ModelFacts:
        return ModelFacts(self.flags, self.outputs)

    # What swift-guard did

    def had_on(self, patch: str) -> bool:
        return patch in self.record.get('patches', ())

    def without_patch(self, patch: str) -> 'JobFacts':
        """Return the same facts, but with this patch left out of the record."""
        others = [name for name in self.record.get('patches', ()) if name != patch]
        return replace(self, record={**self.record, 'patches': others})

    def setting(self, name: str) -> object:
        """Return the value that a SWIFT_GUARD_* variable had, or None for a job without swift-guard."""
        return self.record.get('settings', {}).get(name)

    # The layout

    @property
    def tp(self) -> int:
        return self['tensor_model_parallel_size'] or 1

    @property
    def pp(self) -> int:
        return self['pipeline_model_parallel_size'] or 1

    @property
    def cp(self) -> int:
        return self['context_parallel_size'] or 1

    @property
    def ep(self) -> int:
        return self['expert_model_parallel_size'] or 1

    @property
    def etp(self) -> int:
        """The experts' tensor-parallel size. If the flag is null, Megatron uses the model's."""
        return self['expert_tensor_parallel_size'] or self.tp

    @property
    def dp(self) -> int:
        return self['data_parallel_size'] or max(1, self.ranks // (self.tp * self.pp * self.cp))

    @property
    def ranks(self) -> int:
        return self['world_size'] or self['global_world_size'] or self.tp * self.pp * self.cp

    @property
    def has_sequence_parallel(self) -> bool:
        return bool(self['sequence_parallel']) and self.tp > 1

    # The kind of job

    @property
    def is_export(self) -> bool:
        """Whether these are the flags of `megatron export`. The export of a checkpoint has its training's flags."""
        return bool(self['to_hf'] or self['to_mcore'])

    @property
    def is_lora(self) -> bool:
        return self['tuner_type'] in ('lora', 'lora_llm')

    @property
    def is_16_bit(self) -> bool:
        return bool(self['bf16'] or self['fp16'])

    @property
    def is_resume(self) -> bool:
        return self['finetune'] is False and not self.is_export

    @cached_property
    def resumed_from(self) -> SavedFolder | None:
        """The checkpoint that the job resumed. Rotation may have deleted it since, and its files then read as empty."""
        if not self.is_resume:
            return None
        return next(filter(None, map(self.folder_in, resume.CHECKPOINT_FLAGS)), None)

    def folder_in(self, flag: str) -> SavedFolder | None:
        """Return the first folder that a flag such as `adapters` names, whether or not that folder still exists."""
        value = self[flag]
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, str) and value:
            return SavedFolder(Path(value))
        return None
