"""Find the LoRA of an adapter that PEFT would leave out, and the adapter config with which PEFT loads it.

What PEFT loads depends on its release, on transformers' release and on the model's type. So we do not predict it. We
let PEFT load the adapter's shapes into a model without weights, and see which tensors remain.
"""

import copy
import dataclasses
import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from swift_guard.run.safetensors_headers import read_names, read_shapes
from swift_guard.upstream import PEFT_PREFIX, Config, Json, Model, Tensors, torch

CONFIG_FILE = 'adapter_config.json'
WEIGHTS_FILE = 'adapter_model.safetensors'

_IN_A_LAYER = re.compile(r'(?P<stack>.*?)\.(?P<index>\d+)\.(?P<rest>.+)')
_ONE_EXPERT = re.compile(r'\.experts\.\d+\.')
_FUSED_PROJECTIONS = 2  # `gate_up_proj` holds the gate and the up projection.


class Targets(NamedTuple):
    """The best config that we found for an adapter."""

    config: Json
    left_out: list[str]  # the modules whose LoRA PEFT skips even so, with one example for each kind of layer


class _Trial(NamedTuple):
    """The result of loading an adapter in PEFT."""

    left_out: list[str]  # modules, as PEFT has renamed them
    adapted_parameters: list[str]  # the parameters that PEFT adapts directly, and not through their module


def targets_all_modules(model: Model, folder: Path, config: Json) -> bool:
    """Return whether `model` has every module that the adapter has LoRA for, and `config` names each of them.

    PEFT then loads all of a dense model's adapter, so no trial is needed.
    """
    modules = {name for name, _ in model.named_modules()}
    targets = config.get('target_modules') or []
    for name in filter(_is_lora_matrix, sorted(read_names(folder, WEIGHTS_FILE))):
        module = _module_of(name)
        if isinstance(targets, str):
            is_targeted = re.fullmatch(targets, module) is not None
        else:
            is_targeted = any(f'.{module}'.endswith(f'.{target}') for target in targets)
        if module not in modules or not is_targeted:
            return False
    return True


def find_targets(model: Model, folder: Path, config: Json) -> Targets:
    """Return `config`, extended so that PEFT loads as much as it can of the adapter in `folder`.

    `model` is the base model in transformers, and is not changed. Raise if PEFT refuses the adapter.
    """
    with torch.device('meta'), warnings.catch_warnings():
        warnings.simplefilter('ignore')  # PEFT would warn about the configs that we only try.
        empty_model = type(model)(_without_padding_token(model.config))
        lora = _sample_of_lora(folder / WEIGHTS_FILE, model.config.get_text_config().num_hidden_layers)
        _keep_only_sampled_layers(empty_model, lora)

        config = copy.deepcopy(config)
        _list_numbered_targets(config, sorted(read_names(folder, WEIGHTS_FILE)), model)
        _target_saved_modules(config, lora)
        _target_parameters(config, _routers(empty_model, lora), empty_model)
        trial = _try_to_load(empty_model, config, lora)
        if trial.left_out:
            _target_parameters(config, trial.left_out, empty_model)
            trial = _try_to_load(empty_model, config, lora)

    has_separate_experts = any(_ONE_EXPERT.search(name) for name in lora)
    if config.get('use_rslora') and has_separate_experts:
        # PEFT doubles alpha along with the rank, which keeps the scale only without rsLoRA.
        for name in trial.adapted_parameters:
            if name.endswith('.gate_up_proj'):
                _double_the_rank(config, _within_layer(name))
    if trial.adapted_parameters:
        config['lora_dropout'] = 0.0  # PEFT refuses dropout on a parameter. Inference does not use it.
    return Targets(config, trial.left_out)


def describe(modules: list[str]) -> str:
    """Return the modules' names for a message, without the indices of layers and experts."""
    names = {_ONE_EXPERT.sub('.experts.*.', f'.{_within_layer(module)}')[1:] for module in modules}
    return ', '.join(sorted(names))


def _within_layer(name: str) -> str:
    """Return the part of a name that is the same in each layer, such as `mlp.gate_proj`."""
    match = _IN_A_LAYER.fullmatch(name)
    if match is None:
        return name
    return match['rest']


def _is_lora_matrix(name: str) -> bool:
    # transformers has no MTP layers, and its loss does not depend on them.
    return name.endswith(('.lora_A.weight', '.lora_B.weight')) and '.mtp.' not in name


def _module_of(lora_name: str) -> str:
    return lora_name.removeprefix(PEFT_PREFIX).partition('.lora_')[0]


def _without_padding_token(config: Config) -> Config:
    """Return a copy of a model's config. ms-swift may have set a padding token that is beyond a part's vocabulary."""
    config = copy.deepcopy(config)
    parts = [config]
    while parts:
        part = parts.pop()
        if getattr(part, 'pad_token_id', None) is not None:
            part.pad_token_id = None
        parts += [value for value in vars(part).values() if hasattr(value, 'get_text_config')]
    return config


def _sample_of_lora(file: Path, layer_count: int) -> Tensors:
    """Return empty tensors for the LoRA of the first layer of each kind, which keeps a trial fast for a large model."""
    shapes = read_shapes(file.parent, file.name)
    sample = []
    layers: dict[tuple[int, str], set[str]] = {}
    for name in filter(_is_lora_matrix, sorted(shapes)):
        match = _IN_A_LAYER.fullmatch(name)
        if match is None:
            sample.append(name)
        elif int(match['index']) < layer_count:  # Some models number their MTP layers after the last layer.
            layers.setdefault((int(match['index']), match['stack']), set()).add(match['rest'])

    kinds = []
    for (index, stack), names in sorted(layers.items()):
        if (stack, names) not in kinds:
            kinds.append((stack, names))
            sample += [f'{stack}.{index}.{name}' for name in names]
    return {name: torch.empty(shapes[name]) for name in sample}


def _keep_only_sampled_layers(model: Model, lora: Tensors) -> None:
    """Replace the layers that have no LoRA in the sample with modules that cost nothing to copy and to adapt."""
    matches = [_IN_A_LAYER.fullmatch(name) for name in lora]
    sampled = {int(match['index']) for match in matches if match}
    for name, module in list(model.named_modules()):
        if name.endswith('.layers') and isinstance(module, torch.nn.ModuleList):
            for index in set(range(len(module))) - sampled:
                module[index] = torch.nn.Identity()


def _try_to_load(empty_model: Model, config: Json, lora: Tensors) -> _Trial:
    import peft

    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
    options = {name: copy.deepcopy(value) for name, value in config.items() if name in known}
    # The sample has only LoRA matrices, and there are no weights to initialise them from.
    options.update(lora_dropout=0.0, modules_to_save=None, init_lora_weights=True)

    adapted = peft.PeftModel(copy.deepcopy(empty_model), peft.LoraConfig(**options))
    result: Any = peft.set_peft_model_state_dict(adapted, dict(lora))
    left_out = sorted({_module_of(name) for name in result.unexpected_keys})
    return _Trial(left_out, list(getattr(adapted.base_model, 'targeted_parameter_names', [])))


def _add(config: Json, key: str, name: str) -> None:
    config[key] = sorted({*(config.get(key) or []), name})


def _list_numbered_targets(config: Json, names: list[str], model: Model) -> None:
    """Replace a pattern in `target_modules` with a list, if it matches a module such as `merger.mlp.0`.

    For a MoE model, PEFT reduces the pattern to the last part of each name. It then takes `0` for every first layer,
    and refuses the adapter.
    """
    with_lora = {_module_of(name) for name in filter(_is_lora_matrix, names)}
    has_numbered_target = any(name in with_lora and name.split('.')[-1].isdigit() for name, _ in model.named_modules())
    if not isinstance(config.get('target_modules'), str) or not has_numbered_target:
        return
    targets = set()
    for module in with_lora:
        if _ONE_EXPERT.search(module):
            targets.add(module.rpartition('.')[2])
        else:
            targets.add(_within_layer(module))
    config['target_modules'] = sorted(targets)


def _target_saved_modules(config: Json, lora: Tensors) -> None:
    """Add the experts' projections that `target_modules` lacks. The bridge lists `gate_proj` where it saves `w1`."""
    if not isinstance(config.get('target_modules'), list):
        return
    for name in lora:
        projection = _module_of(name).rpartition('.')[2]
        if _ONE_EXPERT.search(name) and projection not in config['target_modules']:
            _add(config, 'target_modules', projection)


def _routers(model: Model, lora: Tensors) -> list[str]:
    """Return the routers that have LoRA and are not linear layers. PEFT refuses to adapt those as modules."""
    with_lora = {_module_of(name) for name in lora}
    routers = []
    for name, module in model.named_modules():
        if name in with_lora and name.endswith(('.gate', '.router')) and not isinstance(module, torch.nn.Linear):
            routers.append(name)
    return routers


def _target_parameters(config: Json, modules: list[str], model: Model) -> None:
    """Add the weights of these modules to `target_parameters`, where the model has them."""
    parameters = dict(model.named_parameters())
    for module in modules:
        # PEFT wraps fused experts twice. It expects `gate_up_proj` in the inner wrapper, which is named `base_layer`.
        experts = module.removesuffix('.base_layer')
        if f'{experts}.down_proj' in parameters:
            _add(config, 'target_parameters', _within_layer(f'{experts}.down_proj'))
            if module != experts:
                _add(config, 'target_parameters', _within_layer(f'{experts}.gate_up_proj'))
                _double_the_rank(config, _within_layer(f'{experts}.gate_up_proj'))
        elif f'{module}.weight' in parameters and not isinstance(config.get('exclude_modules'), str):
            _add(config, 'target_parameters', _within_layer(f'{module}.weight'))
            # A release of PEFT that does not rename the targets would adapt the module too, and refuses to do both.
            _add(config, 'exclude_modules', _within_layer(module))


def _double_the_rank(config: Json, parameter: str) -> None:
    """Give a fused `gate_up_proj` the rank of both projections' LoRA together, and keep its scale."""
    alpha_factor: float = _FUSED_PROJECTIONS
    if config.get('use_rslora'):
        alpha_factor = math.sqrt(_FUSED_PROJECTIONS)
    pattern = re.escape(parameter)
    config['rank_pattern'] = {pattern: config['r'] * _FUSED_PROJECTIONS, **(config.get('rank_pattern') or {})}
    config['alpha_pattern'] = {pattern: config['lora_alpha'] * alpha_factor, **(config.get('alpha_pattern') or {})}
