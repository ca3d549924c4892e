"""Declare what `data`, `plan`, `rehearse` and `verify` replace and use in upstream.

These commands change upstream only in their own processes, never in a training job. The declarations are compared with
the installed releases before a command starts, as a patch's declarations are. A name that ends in `?` may be missing.
"""

from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Hooks, status
from swift_guard.upstream import PIPELINE, TRAINER

# For `data`.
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

# For `plan`, `rehearse` and `verify`.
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
        'swift.template:Template': 'data_collator max_length',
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
        'swift.arguments': 'BaseArguments TemplateArguments',
        'swift.dataset': 'load_dataset',
        'swift.dataset.packing': 'calculate_matched_group',
        'swift.megatron': 'MegatronExportArguments megatron_export_main',
        'swift.megatron.callbacks.base': 'MegatronCallback',
        'swift.megatron.trainers.batch_sampler': 'MegatronPretrainingRandomSampler',
        'swift.megatron.model': 'get_mcore_model',
        'swift.megatron.model.utils': 'get_mcore_model_config',
        'swift.pipelines.utils': 'get_cached_dataset',
        'swift.utils.utils': 'check_json_format',
        'swift.megatron.utils': 'prepare_mcore_model get_padding_to',
        'swift.utils': 'parse_args HfConfigFactory.get_text_config',
        'megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp:MegatronFSDP': (
            '_replace_param_with_raw_if_needed'
        ),
        'transformers.configuration_utils:PreTrainedConfig': '_experts_implementation?',
        'transformers.modeling_utils:PreTrainedModel': '_from_config',
        'torch.testing._internal.distributed.fake_pg': 'FakeStore',
    },
)


def incompatibility(hooks: Hooks) -> str | None:
    """Return why the installed releases cannot run the command that `hooks` describes, or None if they can."""
    reasons = status.incompatibility(hooks)
    if not reasons:
        return None
    return f'`{hooks.name}` is not compatible with the installed releases: {reasons} Training is not affected.'


def require_compatible(hooks: Hooks) -> None:
    """Raise if the installed releases cannot run the command that `hooks` describes."""
    problem = incompatibility(hooks)
    if problem:
        raise SwiftGuardError(
            f"{problem} To use this command, run `pip install '.[tested]'` in swift-guard's source folder. "
            'That replaces the installed releases with the tested ones.'
        )
