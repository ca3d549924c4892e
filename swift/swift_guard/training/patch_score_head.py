"""score-head: initialise the new head of a reward model or a classifier.

Upstream: ms-swift builds the model without initialising its weights, because a checkpoint will overwrite them. For
`--task_type seq_cls`, which reward models use too, mcore-bridge's `GPTModel.__init__` adds a new output layer.

Problem: a language model's checkpoint has no weights for that layer, so it keeps whatever was in memory. The values can
be NaN, and can differ between ranks and between launches.

Fix: fill the head with normally distributed values that depend only on `--seed`, so that it is the same on every rank
and in every layout. If the checkpoint does have a head, it replaces these values later.
"""

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Model, Original, torch

PATCH = Patch(
    group='results',
    fault='The new head of a reward model or a classifier starts from uninitialised memory.',
    report='https://github.com/modelscope/ms-swift/issues/9370',
    retire_when='mcore-bridge initialises the head.',
    changes_numbers='The initial weights of a new reward or classification head.',
    versions=Versions('mcore-bridge', '1.0', '1.8'),
    fault_in={'mcore_bridge.model.gpt_model:GPTModel': '__init__'},
    needs={'mcore_bridge.model.gpt_model': 'OutputLayerLinear'},
)


@PATCH.wraps('swift.megatron.model.utils:get_mcore_model')
def initialise_head(original: Original[list[Model]], args: Arguments, hf_config: object) -> list[Model]:
    """Build the models as upstream does, and then fill each classification head with seeded random values."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear

    models = original(args, hf_config)
    if args.task_type != 'seq_cls':
        return models

    for model in models:
        for module in model.modules():
            if isinstance(module, OutputLayerLinear):
                # A separate generator does not depend on the rank, and leaves the job's random state unchanged.
                generator = torch.Generator().manual_seed(args.seed)
                values = torch.randn(module.weight.shape, generator=generator, device='cpu')
                module.weight.data.copy_(values * model.config.init_method_std)
    return models
