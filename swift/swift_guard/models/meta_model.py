"""Ask transformers how it would load a checkpoint, using a model on the meta device, which holds no values."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from swift_guard.common.random_state import preserve_random_state
from swift_guard.upstream import Tensor, torch

Shape = tuple[int, ...]


class Unsure(Exception):
    """transformers cannot say what it expects. The message gives the reason."""


@dataclass
class Comparison:
    """How a checkpoint differs from the model. Missing weights and wrong shapes have the model's names."""

    missing: set[str] = field(default_factory=set)
    wrong_shapes: dict[str, str] = field(default_factory=dict)  # a weight -> what is wrong with its shape
    unexpected: set[str] = field(default_factory=set)


class MetaModel:
    """The model that transformers builds for a config, with the conversions that it applies to a checkpoint."""

    def __init__(self, hf_config: Any) -> None:
        try:
            from transformers import conversion_mapping, core_model_loading
        except ImportError:
            raise Unsure('that needs transformers 5') from None

        model_class = find_model_class(hf_config)
        # Going through a dict drops what ms-swift has set only for training, as saving the config does.
        config = model_class.config_class.from_dict(hf_config.to_dict())
        with preserve_random_state(), torch.device('meta'):
            self.model = model_class(config)
        self._weights = self.model.state_dict(keep_vars=True)

        self._rename = core_model_loading.rename_source_key
        transforms = conversion_mapping.get_model_conversion_mapping(self.model)
        self._renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]

    def destination(self, name: str) -> tuple[str, str | None] | None:
        """Return the weight that a checkpoint's tensor goes to, and its converter's pattern. None if there is none."""
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            weight, pattern = self._rename(name, renamings, converters, self.model.base_model_prefix, self._weights)
            if weight in self._weights:
                return weight, pattern
        return None

    def compare(self, shapes: dict[str, Shape]) -> Comparison:
        """Compare a checkpoint's names and shapes with the model's weights."""
        comparison = Comparison()
        loaded: dict[str, Shape] = {}
        # A weight that is made from several tensors, such as fused experts -> each pattern -> its tensors' names.
        to_convert: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, shape in shapes.items():
            destination = self.destination(name)
            if destination is None:
                comparison.unexpected.add(name)
                continue
            weight, pattern = destination
            if pattern is None:
                loaded[weight] = shape
            else:
                to_convert[weight][pattern].append(name)

        for weight, sources in to_convert.items():
            try:
                loaded.update(self._converted_shapes(weight, sources, shapes))
            except (RuntimeError, ValueError, IndexError, KeyError) as error:
                if isinstance(error, NotImplementedError) or 'meta' in str(error):
                    raise Unsure(f'the conversion of {weight} needs its values') from None
                comparison.wrong_shapes[weight] = 'cannot be assembled from the saved tensors'

        for name, shape in loaded.items():
            if name in self._weights and shape != tuple(self._weights[name].shape):
                comparison.wrong_shapes[name] = f'has the shape {list(shape)}, not {list(self._weights[name].shape)}'
        comparison.missing = self._missing({*loaded, *comparison.wrong_shapes})
        return comparison

    def _converted_shapes(
        self, weight: str, sources: dict[str, list[str]], shapes: dict[str, Shape]
    ) -> dict[str, Shape]:
        """Run transformers' converter on tensors without values, and return the names and shapes of its results."""
        first_pattern = next(iter(sources))
        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        converter = copy.deepcopy(by_pattern[first_pattern])  # A converter collects its tensors in itself.

        tensors_by_shape: dict[Shape, Tensor] = {}
        for pattern, names in sources.items():
            for name in names:
                shape = shapes[name]
                if shape not in tensors_by_shape:
                    tensors_by_shape[shape] = torch.empty(shape, device='meta')
                converter.add_tensor(weight, name, pattern, tensors_by_shape[shape])

        converted = converter.convert(weight, model=self.model, config=self.model.config)
        if isinstance(converted, tuple):  # Early releases of transformers 5 also return their errors.
            converted = converted[0]
        results = {}
        for name, value in converted.items():
            tensor = value[0] if isinstance(value, list) else value
            results[name] = tuple(tensor.shape)
        return results

    def _missing(self, loaded_names: set[str]) -> set[str]:
        """Return the weights that get no value. Tied weights are one tensor, so one of their names is enough."""
        loaded_tensors = {id(self._weights[name]) for name in loaded_names if name in self._weights}
        missing = {name for name, tensor in self._weights.items() if id(tensor) not in loaded_tensors}
        return missing - _matching(missing, self.model._keys_to_ignore_on_load_missing)


def find_model_class(hf_config: Any, *, must_generate: bool = False) -> Any:
    """Return transformers' own class for this config. A model's own code is never run for a check.

    With `must_generate`, skip a class that the config names if it predicts no tokens, as that of a classifier.
    """
    import transformers

    model_type = hf_config.model_type
    if model_type in transformers.CONFIG_MAPPING:
        stem = transformers.CONFIG_MAPPING[model_type].__name__.removesuffix('Config')
        # The configs of some models, such as Qwen2.5-Omni, name a class that does not exist.
        for name in [*(hf_config.architectures or []), f'{stem}ForConditionalGeneration', f'{stem}ForCausalLM']:
            model_class = getattr(transformers, name, None)
            if not model_class or model_class.config_class.model_type != model_type:
                continue
            if not must_generate or model_class.can_generate():
                return model_class
    raise Unsure(f'transformers has no model of the type {model_type}')


def _matching(names: set[str], patterns: list[str] | None) -> set[str]:
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns or ())}


def ignored_on_load(names: set[str], hf_config: Any) -> set[str]:
    """Return the names that transformers' model declares to be harmless leftovers in a checkpoint."""
    try:
        model = MetaModel(hf_config).model
    except Exception:  # Without transformers' opinion, the names are still unused.
        return set()
    return _matching(names, model._keys_to_ignore_on_load_unexpected)
