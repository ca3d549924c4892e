"""Choose the few layers that a shrunken model keeps, and update every config key that refers to layers.

A config says what kind each layer is in four ways: with a list that has one entry per layer, with a list of layer
numbers, with the layer at which the kind changes, or with an interval. Start reading at `reduce`.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard.preflight.job import FIRST, LAST, PP, VPP, Job
from swift_guard.upstream import Json

_FEW_LAYERS = 4  # a model with at most this many layers keeps all of them

# The keys that list the numbers of the layers of one kind.
_LAYER_NUMBER_KEYS = ('mlp_only_layers', 'moe_layers')
# The keys that name the layer at which the kind changes. The value of the key plus this offset is the number of layers
# before the change.
_BOUNDARY_OFFSETS = {
    'first_k_dense_replace': 0,
    'moe_layer_start_index': 0,
    'moe_layer_end_index': 1,
    'max_window_layers': 0,
}
# The keys that make every n-th layer special.
_INTERVAL_KEYS = (
    'decoder_sparse_step',
    'full_attention_interval',
    'interleave_moe_layer_step',
    'layer_group_size',
    'moe_layer_freq',
    'moe_layer_interval',
    'no_rope_layer_interval',
)
# With one of these keys, layers depend on other layers or have sizes of their own, so all layers are kept.
_KEYS_THAT_NEED_ALL_LAYERS = ('num_kv_shared_layers', 'per_layer_config')


def reduce(text_config: Json, job: Job) -> dict[str, int]:
    """Keep only a few layers, and return the new values of the job's flags for uneven pipeline stages.

    The remaining layers include every kind of layer. They also end with the same kind, because MTP copies the last one.
    """
    layer_count = text_config['num_hidden_layers']
    if job['pipeline_model_parallel_layout'] or layer_count <= _FEW_LAYERS:
        return {}
    if any(text_config.get(key) for key in _KEYS_THAT_NEED_ALL_LAYERS):
        return {}

    kinds = _layer_kinds(text_config)
    fixed_layers = _fixed_layer_count(text_config)
    candidates = [list(range(layer_count))]
    if not fixed_layers:
        candidates.insert(0, _without_repeats(text_config, kinds))

    for depth, stage_flags in _depths_for_layout(job, layer_count):
        if not max(2, fixed_layers) <= depth < layer_count:
            continue
        for layers in candidates:
            kept_kinds = [kinds[layer] for layer in layers[:depth]]
            if len(kept_kinds) == depth and set(kept_kinds) == set(kinds) and kept_kinds[-1] == kinds[-1]:
                _keep_layers(text_config, layers[:depth])
                return stage_flags
    return {}


def _per_layer_keys(text_config: Json) -> list[str]:
    """Return the keys whose value has one entry for each layer, such as `layer_types`."""
    keys = []
    for key, value in text_config.items():
        # Other lists can have the same length by chance.
        if key in _LAYER_NUMBER_KEYS or key.endswith(('_id', '_ids')):
            continue
        if isinstance(value, list) and len(value) == text_config['num_hidden_layers']:
            keys.append(key)
    return keys


def _boundaries(text_config: Json) -> dict[str, int]:
    """Return the number of layers before the change, for each key that names a change of kind."""
    boundaries = {}
    for key, offset in _BOUNDARY_OFFSETS.items():
        value = text_config.get(key)
        if isinstance(value, int) and value >= 0:  # -1 stands for the last layer, at any depth
            boundaries[key] = value + offset
    return boundaries


def _effective_boundaries(text_config: Json) -> list[int]:
    """Return the layers at which the kind does change, in order."""
    boundaries = _boundaries(text_config)
    if not text_config.get('use_sliding_window'):
        boundaries.pop('max_window_layers', None)
    return sorted({layer for layer in boundaries.values() if 0 < layer < text_config['num_hidden_layers']})


def _intervals(text_config: Json) -> list[int]:
    """Return each n for which every n-th layer is special."""
    values = [text_config.get(key) for key in _INTERVAL_KEYS]
    return [value for value in values if isinstance(value, int) and value > 1]


def _layer_kinds(text_config: Json) -> list[str]:
    """Describe each layer, so that two layers have the same description if they are of the same kind."""
    per_layer_keys = _per_layer_keys(text_config)
    boundaries = _effective_boundaries(text_config)
    intervals = _intervals(text_config)

    kinds = []
    for layer in range(text_config['num_hidden_layers']):
        properties = [text_config[key][layer] for key in per_layer_keys]
        properties += [layer in (text_config.get(key) or ()) for key in _LAYER_NUMBER_KEYS]
        properties += [layer < boundary for boundary in boundaries]
        properties += [(layer + 1) % interval == 0 for interval in intervals]
        kinds.append(str(properties))
    return kinds


def _fixed_layer_count(text_config: Json) -> int:
    """Return how many of the first layers must keep their numbers, because a key such as `ple_layer_ids` names them."""
    count = 0
    for key, value in text_config.items():
        if key.endswith('_layer_ids') and value:
            count = max(count, max(value) + 1)
    return count


def _without_repeats(text_config: Json, kinds: list[str]) -> list[int]:
    """Return the numbers of all layers, except those before a boundary that only repeat an earlier kind.

    Of the three dense layers of DeepSeek-V3, for example, only the first remains.
    """
    # Layers are dropped in multiples of the intervals, so that the later layers keep their places in the pattern.
    period = math.lcm(*_intervals(text_config))
    layers: list[int] = []
    start = 0
    for boundary in _effective_boundaries(text_config):
        end = boundary
        while end - period > start and set(kinds[start : end - period]) == set(kinds[start:boundary]):
            end -= period
        layers += range(start, end)
        start = boundary
    return [*layers, *range(start, len(kinds))]


def _keep_layers(text_config: Json, layers: list[int]) -> None:
    """Change the config so that it describes only these layers."""
    for key in _per_layer_keys(text_config):
        text_config[key] = [text_config[key][layer] for layer in layers]
    for key in _LAYER_NUMBER_KEYS:
        if text_config.get(key):
            text_config[key] = [number for number, layer in enumerate(layers) if layer in text_config[key]]
    for key, boundary in _boundaries(text_config).items():
        layers_before = [layer for layer in layers if layer < boundary]
        text_config[key] = len(layers_before) - _BOUNDARY_OFFSETS[key]
    text_config['num_hidden_layers'] = len(layers)


class _Depth(NamedTuple):
    layers: int
    stage_flags: dict[str, int]  # the layers on the first and the last stage, if the job sets those flags


def _depths_for_layout(job: Job, layer_count: int) -> Iterator[_Depth]:
    """Yield numbers of layers that the job's pipeline stages can divide, starting with the smallest."""
    chunks_per_stage = job[VPP] or 1
    uneven_flags = [flag for flag in (FIRST, LAST) if job[flag]]
    even_stages = job[PP] - len(uneven_flags)

    # With these flags, the embedding or the loss takes the place of one layer.
    slot_flags = ('account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split')
    non_layer_slots = len([flag for flag in slot_flags if job[flag]])
    min_layers_per_chunk = 2 if non_layer_slots else 1

    # An uneven stage gets from one to four more layers per chunk than the other stages, so that it stays uneven.
    for layers_per_chunk, extra_layers in itertools.product(range(min_layers_per_chunk, layer_count), range(1, 5)):
        stage_flags = dict.fromkeys(uneven_flags, (layers_per_chunk + extra_layers) * chunks_per_stage)
        layers_on_even_stages = even_stages * layers_per_chunk * chunks_per_stage
        yield _Depth(sum(stage_flags.values()) + layers_on_even_stages - non_layer_slots, stage_flags)
