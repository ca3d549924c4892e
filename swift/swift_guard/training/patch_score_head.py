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
def initialise(original: Original[list[Model]], args: Arguments, hf_config: object) -> list[Model]:
    """From the seed alone, so that it is the same on every rank and in every layout. Saved weights then replace it."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear

    models = original(args, hf_config)
    for model in models if args.task_type == 'seq_cls' else ():
        for head in (module for module in model.modules() if isinstance(module, OutputLayerLinear)):
            drawn = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(args.seed), device='cpu')
            head.weight.data.copy_(drawn * model.config.init_method_std)
    return models
