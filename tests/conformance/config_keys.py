"""Vary each key of a model's config, one at a time, and compare Megatron's logits with those of transformers.

    python -m scripts.architectures --config-keys [MODEL_TYPE ...]

Equal logits are not enough if only one side ties the output layer to the embedding, because the two then train
differently. So that is compared too.

The keys come from the config's class, so a key that a new release of transformers adds is varied too. If no other value
can be derived for a key, its outcome is NOT_VARIED, and the test fails until `_other_values` or a table knows one.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.harness import architectures, config_models
from tests.harness.ranks import in_process
from tests.harness.training import FP32, OFFLINE

MODEL_TYPES = list(config_models.LANGUAGE_MODELS)
TOLERANCE = 1e-4  # for the norm of the logits' difference, relative to the norm of the logits
ROW_LENGTH = 40  # tokens
WINDOW = 16  # tokens, so that the row crosses it twice
UNCHANGED = '(unchanged)'  # stands for the tiny config itself among the keys

NO_EFFECT = 'no effect'  # transformers' logits stay the same
INVALID = 'invalid'  # transformers itself refuses the value
EQUAL = 'equal'
WARNED = 'warned'
REFUSED = 'refused'  # Megatron raises an error
SILENT = 'differs in silence'
FALSE_ALARM = 'equal, but warned of'
NOT_VARIED = 'not varied'
FAULTS = (SILENT, FALSE_ALARM, NOT_VARIED)


class Outcome(NamedTuple):
    result: str  # one of the constants above
    detail: str = ''  # the distance between the logits, a warning or an error


# These keys describe the tokenizer, the initial weights, generation or a loss, and not the function from ids to logits.
_NOT_OF_THE_MODEL = {
    'bos_token_id',
    'eos_token_id',
    'pad_token_id',
    'initializer_range',
    'output_router_logits',
    'router_aux_loss_coef',
    'use_cache',
}
# A number is doubled, unless it is listed here because its double is invalid or changes too little.
_NUMBERS = {
    'attention_chunk_size': [WINDOW],
    'attention_dropout': [0.5],
    'clip_qkv': [0.5],
    'first_k_dense_replace': [0],
    'final_logit_softcapping': [1.0],
    'floor_scale': [WINDOW],
    'head_dim': [24],
    'moe_layer_end_index': [1],
    'moe_layer_start_index': [0, 2],
    'moe_norm_min': [0.9],
    'no_rope_layer_interval': [2],
    'post_norm_eps': [0.1],
    'q_lora_rank': [None, 16],
    'rms_norm_eps': [0.01],
    'router_jitter_noise': [0.5],
    'sliding_window': [WINDOW // 2],
    'swiglu_limit': [0.5],
    'topk_group': [1, 4],
}
_WORDS = {
    'hidden_act': ['gelu', 'gelu_pytorch_tanh', 'relu2'],
    'hidden_activation': ['gelu', 'relu2'],
    'topk_method': ['group_limited_greedy'],
}
# Some keys have an effect only together with others.
_WINDOWS_ON = {'use_sliding_window': True, 'sliding_window': WINDOW, 'max_window_layers': 1}
_GROUPS_ON = {'topk_method': 'group_limited_greedy', 'n_group': 4, 'topk_group': 2}
_MANY_GROUPS = {'n_routed_experts': 32, 'n_group': 8, 'topk_group': 3, 'num_experts_per_tok': 6}
_COMPANIONS = {
    'attn_scale': {'floor_scale': WINDOW},
    'attn_temperature_tuning': {'floor_scale': WINDOW},
    'layer_types': {**_WINDOWS_ON, 'attention_chunk_size': WINDOW},
    'max_window_layers': _WINDOWS_ON,
    'sliding_window': _WINDOWS_ON,
    'use_sliding_window': _WINDOWS_ON,
}
_COMPANIONS_IN_DEEPSEEK_V2 = {'topk_method': _MANY_GROUPS, 'topk_group': _GROUPS_ON, 'n_group': {'topk_group': 1}}


def _rope_variations(parameters, frequencies):
    """Return other values of `rope_parameters`, by name. `frequencies` is half of the number of rotated channels."""
    kept = {key: parameters[key] for key in ('rope_theta', 'partial_rotary_factor') if key in parameters}
    kept.update({key: value for key, value in parameters.items() if key.startswith('mrope')})
    extended = {'factor': 4.0, 'original_max_position_embeddings': WINDOW}
    yarn = {'rope_type': 'yarn', **extended, 'original_max_position_embeddings': 128}
    variations = {
        'rope_theta': {'rope_theta': 2.5},
        'partial_rotary_factor': {'partial_rotary_factor': parameters.get('partial_rotary_factor', 1) / 2},
        'linear': {'rope_type': 'linear', 'factor': 4.0},
        'dynamic': {'rope_type': 'dynamic', 'factor': 4.0},
        'yarn': yarn,
        'yarn with mscale': {**yarn, 'mscale': 0.7, 'mscale_all_dim': 1.3},
        'yarn with attention_factor': {**yarn, 'attention_factor': 1.5, 'truncate': False, 'beta_fast': 8.0},
        'llama3': {'rope_type': 'llama3', **extended, 'low_freq_factor': 1.0, 'high_freq_factor': 4.0},
        'longrope': {
            'rope_type': 'longrope',
            **extended,
            'short_factor': [1.5] * frequencies,
            'long_factor': [3.0] * frequencies,
        },
    }
    variations = {name: {'rope_type': 'default', **kept, **values} for name, values in variations.items()}
    if 'mrope_section' in parameters:
        variations['mrope_section'] = {**parameters, 'mrope_section': [1, 1, 2]}
    if 'mrope_interleaved' in parameters:
        variations['no mrope_interleaved'] = {key: parameters[key] for key in parameters if key != 'mrope_interleaved'}
    return variations


def _other_values(key, value, text):
    """Return the values to try for this key. The list is empty if none is known."""
    layers = text.num_hidden_layers
    if key in _NUMBERS or key in _WORDS:
        return {**_NUMBERS, **_WORDS}[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or 1]
    if key in ('mlp_only_layers', 'moe_layers'):
        return [[layers - 1]]
    if key == 'layer_types' and len(set(value)) == 1:
        return [['sliding_attention', *value[1:]]]
    if isinstance(value, list) and len(value) == layers:
        return [value[::-1]]
    return []


def _variations(model_type, model):
    """Return the changes to try, by their name in the results. A key that cannot be varied has None."""
    import transformers

    from swift_guard.models import described

    text = described.text_config(model.config)
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    keys = [field.name for field in dataclasses.fields(text) if field.name not in inherited | _NOT_OF_THE_MODEL]
    companions = dict(_COMPANIONS)
    if model_type == 'deepseek_v2':
        companions.update(_COMPANIONS_IN_DEEPSEEK_V2)
    if 'kv_lora_rank' in keys:  # latent attention has keys and values for each head
        companions['num_attention_heads'] = {'num_key_value_heads': 2 * text.num_attention_heads}

    variations = {}
    for key in keys:
        if key == 'rope_parameters':
            continue
        values = _other_values(key, getattr(text, key), text)
        if not values:
            variations[key] = None
        also = {name: value for name, value in companions.get(key, {}).items() if name in keys}
        for value in values:
            variations[f'{key}={json.dumps(value)}'] = {**also, key: value}

    rotary = next(module for module in model.modules() if hasattr(module, 'inv_freq') and _belongs_to(module, text))
    for name, parameters in _rope_variations(text.rope_parameters, len(rotary.inv_freq)).items():
        variations[f'rope_parameters: {name}'] = {'rope_parameters': parameters}
    variations['rope_parameters: dynamic']['max_position_embeddings'] = WINDOW  # where it begins to act

    if config_models.is_multimodal(model_type):
        outer_key = f'{config_models.OUTER}tie_word_embeddings'
        variations[f'{outer_key}=true'] = {outer_key: True}
        variations['tie_word_embeddings=true in both configs'] = {outer_key: True, 'tie_word_embeddings': True}
    return variations


def _belongs_to(module, text):
    return type(getattr(module, 'config', None)) is type(text)


def _inputs(model_type):
    """Return one row. If the model has three position axes, they differ, as they do within an image."""
    import torch

    input_ids = torch.randint(256, (1, ROW_LENGTH), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(ROW_LENGTH)[None]
    has_axes = 'mrope_section' in config_models.LANGUAGE_MODELS[model_type].get('rope_parameters', {})
    if has_axes:
        positions = torch.stack([positions, positions // 2, positions % 7])
    return {'input_ids': input_ids, 'position_ids': positions}


def _distance(logits, reference):
    if logits.shape != reference.shape:
        return float('inf')
    return ((logits - reference).norm() / reference.norm()).item()


def _first_line(error):
    return f'{type(error).__name__}: {error}'.splitlines()[0][:200]


def _is_tied_in_transformers(model):
    language_model = getattr(model, 'thinker', model)
    return language_model.get_output_embeddings().weight is language_model.get_input_embeddings().weight


def _is_tied_in_megatron(model):
    return not any(name.endswith('output_layer.weight') for name, _ in model.named_parameters())


class _Comparer:
    """Compares the variations of one architecture, in the process of one rank."""

    def __init__(self, model_type, folder):
        from swift.megatron.arguments import MegatronSftArguments

        self.model_type = model_type
        self.folder = Path(folder, 'model')
        self.inputs = _inputs(model_type)
        self.unchanged_model = config_models.make_model(model_type)
        self.unchanged_logits = self._in_transformers(self.unchanged_model)

        # The arguments start the process groups, and do not depend on the varied keys. So they are made once.
        self.unchanged_model.save_pretrained(self.folder)
        flags = {**OFFLINE, **FP32, 'padding_free': False, **architectures.NEEDED_FLAGS.get(model_type, {})}
        del flags['report_to']
        self.args = MegatronSftArguments(
            model=str(self.folder),
            model_type=model_type,
            template='chatml',
            dataset=['unread.jsonl'],
            output_dir=str(Path(folder, 'output')),
            max_length=ROW_LENGTH,
            # This flag saves the tower's pass over an empty image. Upstream crashes with it for Muse Glimmer.
            language_model_only=config_models.is_multimodal(model_type) and model_type != 'muse_glimmer',
            **flags,
        )

    def _in_transformers(self, model):
        return getattr(model, 'thinker', model)(**self.inputs, use_cache=False).logits

    def _in_megatron(self, model):
        """Load a model of transformers. Return Megatron's logits, whether it is tied, and the job's warnings."""
        import transformers
        from swift.megatron.model import get_mcore_model

        from swift_guard.models import config_differences

        shutil.rmtree(self.folder)
        model.save_pretrained(self.folder)
        # mcore-bridge adds an entry to this table, with which transformers can no longer initialise its own models.
        with mock.patch.dict(transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS):
            [built] = get_mcore_model(self.args, transformers.AutoConfig.from_pretrained(self.folder))
            built.config.bridge.load_weights([built], str(self.folder))
            logits = built.eval()(**self.inputs, attention_mask=None)
        warnings = [difference.message for difference in config_differences.find(built.config, ROW_LENGTH)]
        return logits, _is_tied_in_megatron(built), warnings

    def compare(self, changes):
        """Return the `Outcome` of the model with these changes to its config."""
        try:
            model = config_models.make_model(self.model_type, changes)
            reference = self._in_transformers(model)
        except Exception as error:
            return Outcome(INVALID, _first_line(error))

        # Megatron runs even if transformers ignores the key, because Megatron may not ignore it.
        try:
            logits, is_tied, warnings = self._in_megatron(model)
        except Exception as error:
            return Outcome(REFUSED, _first_line(error))

        distance = _distance(logits, reference)
        if distance <= TOLERANCE and is_tied == _is_tied_in_transformers(model):
            if warnings:
                return Outcome(FALSE_ALARM, warnings[0])
            if changes and _distance(reference, self.unchanged_logits) <= TOLERANCE:
                return Outcome(NO_EFFECT)
            return Outcome(EQUAL, f'{distance:.1e}')

        changed_keys = [key.removeprefix(config_models.OUTER) for key in changes]
        if 'rope_parameters' in changes:  # a key may have been added, changed or removed
            changed_keys += changes['rope_parameters']
            changed_keys += config_models.LANGUAGE_MODELS[self.model_type].get('rope_parameters', {})
        for warning in warnings:
            if not changes or any(key in warning for key in changed_keys):
                return Outcome(WARNED, f'{distance:.1e}: {warning}')
        return Outcome(SILENT, f'{distance:.1e}')


def _sweep_in_rank(model_type, folder, keys):
    import torch

    torch.set_grad_enabled(False)
    comparer = _Comparer(model_type, folder)
    outcomes = {UNCHANGED: comparer.compare({})}
    for name, changes in _variations(model_type, comparer.unchanged_model).items():
        if keys is None or name.startswith(tuple(keys)):
            outcomes[name] = Outcome(NOT_VARIED) if changes is None else comparer.compare(changes)
    return {name: tuple(outcome) for name, outcome in outcomes.items()}


def sweep(model_type, folder, keys=None, env=None):
    """Return the `Outcome` of each variation of this architecture, by a name such as `hidden_act="gelu"`.

    With `keys`, only the variations whose names begin with one of them are tried. UNCHANGED is always tried.
    """
    outcomes = in_process(_sweep_in_rank, model_type, folder, keys, env=env)
    return {name: Outcome(*outcome) for name, outcome in outcomes.items()}


def with_result(outcomes, *results):
    """Return only the outcomes that have one of these results."""
    return {name: outcome for name, outcome in outcomes.items() if outcome.result in results}
