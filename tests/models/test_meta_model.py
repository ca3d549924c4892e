"""The comparison with transformers accepts the names that transformers itself saves, for every architecture."""

import copy

import pytest

from tests.harness import architectures
from tests.harness.ranks import in_process


def compare_own_saves():
    """Return, by architecture, the false alarms and whether a removed tensor is noticed."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    from swift_guard.models.meta_model import MetaModel

    outcomes = {}
    for model_type in architectures.known():
        if model_type not in transformers.CONFIG_MAPPING:
            continue
        values = copy.deepcopy(architectures.CONFIGS.get(model_type, {}))
        config = transformers.AutoConfig.for_model(model_type, **values)
        text_config = config.get_text_config()
        for key in ('num_experts', 'n_routed_experts', 'num_local_experts'):
            if getattr(text_config, key, None):
                setattr(text_config, key, 4)  # Splitting hundreds of experts would take most of the time.
        try:
            model = MetaModel(config)
        except Exception:  # transformers cannot build every default config. The test counts those that it can.
            continue
        tied = model.model.all_tied_weights_keys
        weights = {name: tensor for name, tensor in model.model.state_dict().items() if name not in tied}
        saved = revert_weight_conversion(model.model, weights)
        shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
        complete = model.compare(shapes)
        del shapes[list(shapes)[len(shapes) // 2]]
        incomplete = model.compare(shapes)
        outcomes[model_type] = {
            'false alarms': sorted([*complete.missing, *complete.wrong_shapes])[:3],
            'notices': bool(incomplete.missing or incomplete.wrong_shapes),
        }
    return outcomes


@pytest.mark.long
def test_no_architecture_raises_a_false_alarm():
    outcomes = in_process(compare_own_saves)
    wrong = {name: outcome for name, outcome in outcomes.items() if outcome != {'false alarms': [], 'notices': True}}
    assert wrong == {}
    assert len(outcomes) >= 30
