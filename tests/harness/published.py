"""Model folders around config.json files as their publishers wrote them. Such files are not part of this repository."""

import json
import os
from pathlib import Path

from tests.harness import architectures

VARIABLE = 'PUBLISHED_CONFIGS'
# ms-swift's name for a model type, where it differs from the name in the config.
_SWIFT_NAMES = {'kimi_k2': 'deepseek_v3'}


def configs():
    """Return each NAME/config.json in the folder that the variable names."""
    folder = os.environ.get(VARIABLE)
    if not folder:
        return []
    return sorted(Path(folder).glob('*/config.json'))


def build(config_file, folder):
    """Write a model folder with this config and a byte-level tokenizer, and return the flags of a job that uses it.

    The publisher's code is not at hand. transformers' own classes replace it, or else plain classes.
    """
    import transformers
    from swift.model import MODEL_MAPPING

    written = json.loads(Path(config_file).read_text(encoding='utf-8'))
    model_type = written['model_type']
    folder.mkdir()
    if model_type in transformers.CONFIG_MAPPING:
        written.pop('auto_map', None)
    else:
        written['auto_map'] = architectures.write_plain_classes(model_type, folder)
    (folder / 'config.json').write_text(json.dumps(written))

    meta = MODEL_MAPPING[_SWIFT_NAMES.get(model_type, model_type)]
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    flags = architectures.add_tokenizer(meta, config, folder)
    return {**flags, **architectures.NEEDED_FLAGS.get(model_type, {})}
