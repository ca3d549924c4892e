"""Find the model for the demos and the benchmarks: the user's folder, SmolLM2 from the hub, or a generated one."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = 'HuggingFaceTB/SmolLM2-135M-Instruct'
# The files are listed here because some mirrors serve a repository's files but cannot list them.
FILES = (
    'config.json',
    'generation_config.json',
    'special_tokens_map.json',
    'tokenizer_config.json',
    'tokenizer.json',
    'model.safetensors',
)
HUB_TIMEOUT_SECONDS = (4, 12)  # to connect, and to answer
# The model that is generated where there is no hub.
GENERATED_SIZES = {
    'hidden_size': 128,
    'intermediate_size': 384,
    'num_hidden_layers': 4,
    'max_position_embeddings': 8192,
    'initializer_range': 0.02,
}


@dataclass
class Model:
    """A folder with a model in transformers' format, and the name to print for it."""

    folder: Path
    name: str
    generated: bool = False

    @property
    def config(self) -> dict:
        return json.loads((self.folder / 'config.json').read_text(encoding='utf-8'))

    @property
    def flags(self) -> dict[str, str]:
        """The flags that name this model in a job."""
        return {'model': str(self.folder), 'model_type': self.config['model_type'], 'template': 'chatml'}


def _download(**options: bool) -> Path:
    """Download the model's files into the hub's cache, and return their folder."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(REPOSITORY, name, **options)) for name in FILES]
    return paths[0].parent


def _from_the_hub() -> Path:
    """Return the model's folder in the hub's cache, and download the model first if it is not there."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return _download(local_files_only=True)
    except LocalEntryNotFoundError:
        # A download retries for a long time, so first ask once whether there is a hub.
        get_hf_file_metadata(hf_hub_url(REPOSITORY, FILES[0]), timeout=HUB_TIMEOUT_SECONDS)
    print(f'Downloading {REPOSITORY} (270 MB).', flush=True)
    return _download()


def find(scratch: Path) -> Model:
    """Return the model in the folder $MODEL, or else SmolLM2. If there is no hub, generate a model under `scratch`."""
    given = os.environ.get('MODEL')
    if given:
        folder = Path(given).expanduser().absolute()
        if not (folder / 'config.json').is_file():
            sys.exit(f'MODEL={given} is not a folder with a config.json. Name a model folder, or unset MODEL.')
        return Model(folder, folder.name)
    try:
        return Model(_from_the_hub(), REPOSITORY)
    except Exception as error:  # each release of the hub's client has its own kinds of network error
        cause = str(error).strip().partition('\n')[0]
        print(f'Cannot get {REPOSITORY} from the model hub ({type(error).__name__}: {cause})')
        print('Using a small generated model instead. To use your own, set MODEL=FOLDER.', flush=True)
    from tests.harness import tiny_models

    folder = scratch / 'generated-model'
    tiny_models.build('llama', folder, sizes=GENERATED_SIZES)
    return Model(folder, 'a generated model', generated=True)
