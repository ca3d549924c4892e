"""What `data`, `plan`, `rehearse` and `verify` change and need in upstream. They do so in processes of their own."""

from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Hooks, status
from swift_guard.upstream import PIPELINE, TRAINER

PREPARING = Hooks(
    'swift-guard data',
    swaps={PIPELINE: '_save_val_dataset _show_dataset'},
    needs={
        PIPELINE: '_prepare_template _prepare_dataset',
        'swift.arguments': 'BaseArguments',
        'swift.cli.main': 'parse_yaml_args',
        'swift.pipelines': 'SwiftSft',
        'swift.utils': 'parse_args',
    },
)
CHECKING = Hooks(
    'swift-guard plan',
    swaps={
        TRAINER: '_initialize_embedding data_collator forward_step save_checkpoint train',
        'swift.megatron.pipelines.train.sft:MegatronSft': 'prepare_trainer',
        'swift.arguments:BaseArguments': 'get_model_processor',
        'swift.megatron.pipelines.train.sft': 'plot_images',
        'swift.megatron.trainers.base': 'load_mcore_checkpoint',
        'swift.megatron.trainers.rlhf_mixin': 'load_mcore_checkpoint safe_snapshot_download',
        'swift.megatron.utils.utils:logger': 'info?',
        'swift.template:Template': 'max_length',
        'mcore_bridge.bridge:GPTBridge': 'load_weights',
        'mcore_bridge.model:GPTModel': '_postprocess',
        'mcore_bridge.model.mm_gpts.utils:HuggingFaceVit': '__init__',
        'megatron.core.dist_checkpointing.strategies.filesystem_async': 'mp?',
        'megatron.core.models.common.embeddings.language_model_embedding:LanguageModelEmbedding': 'forward',
        'megatron.core.optimizer.optimizer:MegatronOptimizer': 'step',
        'megatron.core.transformer.moe.router:Router': 'gating',
        'torch.distributed': 'new_group all_gather_object all_reduce broadcast barrier',
        'transformers.hf_argparser:HfArgumentParser': 'parse_args_into_dataclasses error?',
    },
    needs={
        **PREPARING.needs,
        TRAINER: '_prepare_batch',
        'swift.dataset': 'load_dataset',
        'swift.megatron.callbacks.base': 'MegatronCallback',
        'swift.megatron.trainers.batch_sampler': 'MegatronPretrainingRandomSampler',
        'swift.megatron.model': 'get_mcore_model',
        'swift.megatron.model.utils': 'get_mcore_model_config',
        'swift.pipelines.utils': 'get_cached_dataset',
        'swift.megatron.utils': 'prepare_mcore_model get_padding_to',
        'swift.utils': 'parse_args HfConfigFactory.get_text_config',
        'megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp:MegatronFSDP': (
            '_replace_param_with_raw_if_needed'
        ),
        'torch.testing._internal.distributed.fake_pg': 'FakeStore',
    },
)


def incompatibility(hooks: Hooks) -> str | None:
    if flaws := status.incompatibility(hooks):
        return f'`{hooks.name}` is not compatible with the installed releases: {flaws} Training does not need it.'
    return None


def require_compatible(hooks: Hooks) -> None:
    if problem := incompatibility(hooks):
        raise SwiftGuardError(f'{problem} To use this command, install the `tested` extra of swift-guard.')
