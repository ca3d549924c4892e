"""`ModelFacts`: what a job's files say about the model that it trains."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from swift_guard.audit.saved import Outputs, SavedFolder
from swift_guard.audit.unknown import Unknown
from swift_guard.upstream import NESTED_CONFIGS, Flags, Json

_EXPERT_COUNT_KEYS = ('num_experts', 'n_routed_experts', 'num_local_experts', 'moe_num_experts')


class ModelFacts:
    """The model of one job. The base model's folder is often gone, so ask about `type` before reading the config."""

    def __init__(self, flags: Flags, outputs: Outputs) -> None:
        self._flags = flags
        self._outputs = outputs

    @property
    def type(self) -> str:
        """ms-swift's `--model_type`, which can differ from the config's."""
        return str(self._flags.get('model_type') or '')

    @cached_property
    def base(self) -> SavedFolder | None:
        """The folder that `--model` named, if it is on this machine."""
        for flag in ('model_dir', 'model'):
            path = self._flags.get(flag)
            if isinstance(path, str) and path:
                folder = SavedFolder(Path(path))
                if folder.config:
                    return folder
        return None

    @property
    def config(self) -> Json:
        """The base model's config.json, or else a saved copy. A saved copy also has transformers' default values."""
        if self._config is None:
            raise Unknown("the model's config.json is neither in the run's folder nor where --model says")
        return self._config

    @property
    def has_config(self) -> bool:
        return self._config is not None

    @cached_property
    def _config(self) -> Json | None:
        if self.base:
            return self.base.config
        return next((save.config for save in self._outputs.saves if save.config), None)

    @property
    def text_config(self) -> Json:
        """The config of the language model, which is `config` itself for a text model."""
        config = self.config
        for name in NESTED_CONFIGS:
            if isinstance(config.get(name), dict):
                config = config[name]
        return config

    def value(self, key: str, default: Any = None) -> Any:
        """Return a key of the language model's config, or else of the outer config."""
        return self.text_config.get(key, self.config.get(key, default))

    @property
    def family(self) -> str:
        """transformers' `model_type`. Without a config, this is ms-swift's, which is the same for most models."""
        if self._config is None:
            return self.type
        return str(self.config.get('model_type') or self.type)

    @property
    def is_moe(self) -> bool:
        described = self._described('is_moe_model')
        if self._config is None and described is not None:
            return described
        return any(self.value(key) for key in _EXPERT_COUNT_KEYS)

    @property
    def is_multimodal(self) -> bool:
        return bool(self._flags.get('is_multimodal') or self._described('is_multimodal'))

    def _described(self, name: str) -> bool | None:
        """Return a boolean field of upstream's `ModelInfo`, which args.json holds as that object's repr."""
        match = re.search(rf'\b{name}=(True|False)', str(self._flags.get('model_info')))
        if match is None:
            return None
        return match[1] == 'True'
