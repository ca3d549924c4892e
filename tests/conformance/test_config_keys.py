"""No key of a model's config makes Megatron differ from transformers without a warning or an error."""

import pytest

from tests.conformance import config_keys
from tests.conformance.config_keys import EQUAL, FAULTS, INVALID, NO_EFFECT, REFUSED, UNCHANGED, WARNED, with_result


def test_a_few_keys_of_one_architecture(tmp_path):
    keys = ['clip_qkv', 'norm_topk_prob', 'max_position_embeddings', 'rope_parameters: linear']
    outcomes = config_keys.sweep('olmoe', tmp_path, keys)
    assert {name: outcome.result for name, outcome in outcomes.items()} == {
        UNCHANGED: EQUAL,
        'clip_qkv=0.5': WARNED,
        'norm_topk_prob=true': EQUAL,
        'max_position_embeddings=1024': NO_EFFECT,
        'rope_parameters: linear': EQUAL,
    }


@pytest.mark.long
@pytest.mark.parametrize('model_type', config_keys.MODEL_TYPES)
def test_every_key(model_type, tmp_path):
    outcomes = config_keys.sweep(model_type, tmp_path)
    assert outcomes[UNCHANGED].result == EQUAL, outcomes[UNCHANGED]
    assert with_result(outcomes, *FAULTS) == {}

    # An error is an accepted outcome, so a broken harness must not pass by raising one for every key.
    errors = with_result(outcomes, INVALID, REFUSED)
    assert len(errors) < len(outcomes) / 4, errors
