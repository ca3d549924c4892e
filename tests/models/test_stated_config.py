"""An audit reads a config.json as transformers does, also where the file leaves keys to their defaults."""

import pytest

from swift_guard.models import described, routing
from swift_guard.models.evidence import stated_config
from tests.harness import config_models
from tests.harness.ranks import in_process

LAYERS = 90  # more than any default of `max_window_layers`


def description(text):
    """Return all that the audit derives from a config with the help of defaults."""
    keys = stated_config.DEFAULTS.get(described.family(text), {})
    return {
        **{key: getattr(text, key) for key in keys if key != 'use_sliding_window'},
        'partial_rotary_factor': getattr(text, 'partial_rotary_factor', None),
        'windows': described.window_layers(text),
        'without_rope': described.layers_without_rope(text),
        'chunks': described.layers_of_type(text, 'chunked_attention') if described.family(text) == 'llama4' else None,
        'routing': routing.of_checkpoint(text),
    }


def both_descriptions():
    import transformers

    results = {}
    for family in stated_config.DEFAULTS:
        config_class = type(described.text_config(transformers.AutoConfig.for_model(family)))
        keys = {'num_hidden_layers': LAYERS}
        if hasattr(config_class, 'use_sliding_window'):
            keys['use_sliding_window'] = True
        stated = stated_config.of_json({'model_type': config_class.model_type, **keys})
        results[family] = (description(stated), description(config_class(**keys)))
    return results


@pytest.mark.long
def test_the_defaults_are_those_of_transformers():
    for family, (stated, in_transformers) in in_process(both_descriptions).items():
        assert stated == in_transformers, family


def test_the_compared_families_are_those_of_the_sweep():
    assert set(config_models.LANGUAGE_MODELS) == described.COMPARED_FAMILIES
