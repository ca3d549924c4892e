"""Compare the names and shapes in a saved model or adapter with what transformers expects. Only headers are read."""

import re
from pathlib import Path

from swift_guard.log import logger
from swift_guard.models import tensor_names
from swift_guard.models.meta_model import Comparison, MetaModel, Unsure
from swift_guard.run.safetensors_headers import ADAPTER_FILE, Unreadable, read_names, read_shapes
from swift_guard.upstream import PEFT_PREFIX, Config

_HEAD = re.compile(r'(^|\.)(lm_head|score)\.')
_ONE_EXPERT = re.compile(r'\.experts\.\d+\.')
_PEFT_PARTS = re.compile(r'\.(lora_A|lora_B|base_layer|modules_to_save)(?=\.)')


def report(folder: Path, config: Config, *, is_adapter: bool) -> None:
    """Warn if transformers or PEFT would not load the saved weights. Where that cannot be told, only say so."""
    try:
        model = MetaModel(config.hf_config)
        if is_adapter:
            _check_adapter(folder, model, config)
        else:
            _check_model(folder, model, config)
    except (Unsure, Unreadable) as reason:
        logger.info(f'The weights in {folder} are not compared with transformers, because {reason}.')
    except Exception as error:  # Each architecture and each release of transformers can fail in its own way.
        logger.info(f'The weights in {folder} are not compared with transformers, because of {error!r}.')


def _has_other_head(config: Config) -> bool:
    """Return whether the job has replaced or removed the head, which the saved config does not record."""
    return config.task_type in ('seq_cls', 'embedding')


def _compare(folder: Path, model: MetaModel, config: Config) -> Comparison:
    comparison = model.compare(read_shapes(folder))
    if _has_other_head(config):
        for name in [*comparison.missing, *comparison.wrong_shapes]:
            if _HEAD.search(name):
                comparison.missing.discard(name)
                comparison.wrong_shapes.pop(name, None)
    return comparison


def _require_base_to_load(model: MetaModel, config: Config) -> None:
    """Raise `Unsure` if the model has its own code, and transformers' class does not match its original files."""
    if not getattr(config.hf_config, 'auto_map', None):
        return
    base = _compare(Path(config.hf_config.name_or_path), model, config)
    # The shapes are left out, because the base may be quantised or have a smaller vocabulary.
    if base.missing:
        raise Unsure('the model has its own code')


def _check_model(folder: Path, model: MetaModel, config: Config) -> None:
    comparison = _compare(folder, model, config)
    if not comparison.missing and not comparison.wrong_shapes:
        logger.info(f'The weights in {folder} have the names and shapes that transformers expects.')
        return
    _require_base_to_load(model, config)

    class_name = type(model.model).__name__
    if comparison.missing:
        unknown = comparison.unexpected - tensor_names.in_mtp_layers(comparison.unexpected)
        instead = ''
        if unknown:
            instead = f' It would ignore these saved tensors: {tensor_names.listed(unknown)}.'
        logger.warning(
            f'{folder} lacks {len(comparison.missing):,} of the weights of {class_name}: '
            f'{tensor_names.listed(comparison.missing)}. transformers would draw them at random or reset them.'
            f'{instead} Do not serve this model before you have checked its output. To copy weights that Megatron does '
            'not train from the base model, pass --save_missing_weights true.'
        )
    if comparison.wrong_shapes:
        first = min(comparison.wrong_shapes)
        logger.warning(
            f'In {folder}, {len(comparison.wrong_shapes):,} of the weights of {class_name} have a wrong shape: '
            f'{tensor_names.listed(comparison.wrong_shapes)}. For example, {first} {comparison.wrong_shapes[first]}. '
            'transformers will refuse to load this model. Check that no flag changes a size that config.json gives.'
        )


def _check_adapter(folder: Path, model: MetaModel, config: Config) -> None:
    """Warn of an adapter's tensors whose module does not exist in transformers' model."""
    names = read_names(folder, ADAPTER_FILE)
    homeless = set()
    for name in names - tensor_names.in_mtp_layers(names):
        # PEFT has its own rules for fused experts, and ms-swift adds the head of a classifier itself.
        if _ONE_EXPERT.search(name) or (_has_other_head(config) and _HEAD.search(name)):
            continue
        weight = _PEFT_PARTS.sub('', name.removeprefix(PEFT_PREFIX))
        if model.destination(weight) is None:
            homeless.add(name)
    # An adapter need not have the tensors by which an MTP layer is recognised, but that layer follows the last one.
    if config.mtp_num_layers:
        mtp_indices = range(config.num_layers, config.num_layers + config.mtp_num_layers)
        homeless -= {name for name in homeless if any(f'.layers.{index}.' in name for index in mtp_indices)}
    if not homeless:
        return

    _require_base_to_load(model, config)
    logger.warning(
        f'{type(model.model).__name__} has no module for {len(homeless):,} of the tensors in the adapter {folder}: '
        f'{tensor_names.listed(homeless)}. PEFT may load the adapter without them. Do not serve this adapter before '
        'you have checked its output.'
    )
