"""Write, load and save models with transformers. Call these functions only in a fork, as they change transformers.

A weight has two names. Its "checkpoint name" is the one in a safetensors file. While transformers loads a checkpoint,
it renames some weights and joins others, such as a layer's experts. That gives each weight its "parameter name".
"""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from swift_guard.files import read_json
from swift_guard.models.meta_model import find_model_class
from swift_guard.upstream import Config, Model, Tensor, Tensors, torch

_NOISE = 0.1  # the standard deviation that is added to biases and norms. Their initial constants would hide faults
_WEIGHT_FILES = ('*.safetensors', '*.index.json')


class Loaded(NamedTuple):
    model: Model
    random_weights: list[str]  # the parameters that the checkpoint lacks, or holds in another shape


def read_config(folder: Path) -> Config:
    """Return a folder's config as an object of transformers' own class, even if the model comes with its own code."""
    import transformers

    # mcore-bridge registers its own rotary function under this name, which transformers would then use too.
    transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.pop('default', None)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if hasattr(config, 'thinker_config'):
        config.enable_audio_output = False  # Megatron trains only the part of an Omni model that writes text
    # transformers gives the padding token's embedding no gradient, and Megatron treats that token like any other. The
    # token's id may also be beyond the small vocabulary.
    config.pad_token_id = None
    config.get_text_config().pad_token_id = None
    return config


def read_tensors(folder: Path) -> Tensors:
    """Return the tensors of all safetensors files in a folder."""
    from safetensors.torch import load_file

    tensors = {}
    for path in sorted(folder.glob('*.safetensors')):
        tensors.update(load_file(path))
    return tensors


def load(config: Config, tensors: Tensors) -> Loaded:
    """Load a checkpoint's tensors into a new fp32 model, in the way that `from_pretrained` loads their files."""
    import transformers

    config = copy.deepcopy(config)
    config._experts_implementation = 'eager'
    # The method of the base class needs no folder. Qwen2.5-Omni's own method reads its voices from one.
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
    model, loading_info = from_pretrained(
        find_model_class(config, must_generate=True),
        None,
        config=config,
        state_dict={name: tensor.clone() for name, tensor in tensors.items()},
        dtype=torch.float32,
        attn_implementation='eager',
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = [name for name, *_ in loading_info['mismatched_keys']]
    return Loaded(model.train(), sorted([*loading_info['missing_keys'], *mismatched]))


def with_checkpoint_names(model: Model, tensors: Tensors) -> Tensors:
    """Convert tensors that have the model's parameter names to the names and shapes of a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={name: tensor.clone() for name, tensor in tensors.items()})
        return {name: tensor.clone() for name, tensor in read_tensors(Path(folder)).items()}


def write_random_model(source: Path, folder: Path, seed: int) -> None:
    """Copy the model folder `source` to `folder`, with random weights that transformers has made and saved."""
    config = read_config(source)
    if config.model_type == 'internvl':
        config.tie_word_embeddings = _internvl_is_tied(config, source)
    torch.manual_seed(seed)
    model_class = find_model_class(config, must_generate=True)
    model = model_class._from_config(config, dtype=torch.float32, attn_implementation='eager')
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                _randomise(name, tensor)
    model.save_pretrained(folder)
    # This also puts the config back as its publisher wrote it, because transformers rewrites some keys when it saves.
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*_WEIGHT_FILES), dirs_exist_ok=True)


def _internvl_is_tied(config: Config, folder: Path) -> bool:
    """Return whether a checkpoint of InternVL with this config uses its embedding as lm_head.

    The outer config's key is true by default, even for a model with its own lm_head. transformers then finds both
    weights in the checkpoint, and does not tie them. So the language model's key tells what the checkpoint holds.
    """
    key = 'tie_word_embeddings'
    written = read_json(folder / 'config.json') or {}
    for part in (written.get('text_config') or {}, written):
        if part.get(key) is not None:
            return part[key]
    return getattr(config.text_config, key, False)


def _randomise(name: str, tensor: Tensor) -> None:
    """Give a weight values with which its layer has a clear effect on the loss."""
    if name.endswith('A_log'):
        tensor -= 4  # with its initial value, linear attention forgets each token at once
    if tensor.ndim <= 1 or 'bias' in name:
        tensor += _NOISE * torch.randn_like(tensor)
        return

    is_image_convolution = tensor.ndim > 3
    input_size = tensor[0].numel() if is_image_convolution else tensor.shape[-1]
    tensor.normal_(std=input_size**-0.5)
