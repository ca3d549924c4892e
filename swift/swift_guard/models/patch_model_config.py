"""model-config: warn of each key of the model's config that Megatron does not follow.

Upstream: `get_mcore_model` builds a model from the keys that mcore-bridge knows, and passes over the others.

Problem: the job trains another model than the one that transformers builds from the same config, and its loss curve
looks healthy.

Fix: once the model is built, log one warning for each difference that config_differences.py finds. The job is not
changed.
"""

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.models import config_differences, described
from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import Arguments, Config, Model, Original

PATCH = Patch(
    group='convenience',
    fault="Megatron ignores some keys of a model's config, or reads them differently from transformers, with no "
    'message. This patch warns of each such key that matters in the job.',
    retire_when='mcore-bridge follows or refuses every key that changes the model in transformers.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('swift.megatron.model.utils:get_mcore_model')
def check_built_model(original: Original[list[Model]], args: Arguments, hf_config: object) -> list[Model]:
    models = original(args, hf_config)
    if is_rank_zero():
        _warn_of_differences(args, models[0].config)
    return models


@PATCH.observer
def _warn_of_differences(args: Arguments, config: Config) -> None:
    for difference in config_differences.find(config, described.longest_sample(args)):
        warn_once(difference.message)  # a reference model has the same config
