"""Run only the dataset preparation of upstream's pipelines, on forked ranks."""

import itertools
import os
from pathlib import Path

from tests.harness.ranks import Job
from tests.harness.training import OFFLINE, argv

# With these off, a local file goes the way of folders and hub datasets, through the `datasets` library's cache.
OWN_READING = ('dataset-reader', 'tokenise-once')


def caches(folder):
    return {'MODELSCOPE_CACHE': folder / 'modelscope', 'HF_DATASETS_CACHE': folder / 'huggingface'}


def new_pipeline(flags):
    """`command` among the flags picks it; the default is `megatron sft`, or `megatron rlhf` for an `rlhf_type`."""
    import datasets.config
    from swift.megatron.pipelines.train import pretrain, rlhf, sft
    from swift.pipelines.train import SwiftRLHF, SwiftSft

    datasets.config.HF_DATASETS_CACHE = Path(os.environ['HF_DATASETS_CACHE'])  # it was read at import
    flags = dict(flags)
    command = flags.pop('command', 'megatron rlhf' if 'rlhf_type' in flags else 'megatron sft')
    pipelines = {
        'megatron sft': sft.MegatronSft,
        'megatron rlhf': rlhf.MegatronRLHF,
        'megatron pt': pretrain.MegatronPretrain,
        'swift sft': SwiftSft,
        'swift rlhf': SwiftRLHF,
    }
    return pipelines[command](argv(flags))


def token_rows(dataset):
    """Every sample as the trainer would get it."""
    if dataset is None:
        return None
    rows = (dataset[index] for index in range(len(dataset))) if hasattr(dataset, '__len__') else iter(dataset)
    packs = (row if isinstance(row, list) else [row] for row in itertools.islice(rows, 200))
    return [[{key: sample[key] for key in sample if key.endswith('input_ids')} for sample in pack] for pack in packs]


def prepare_main(flags, *setups):
    """Runs in each rank. A setup may return a function, whose result is reported beside the rows."""
    pipeline = new_pipeline(flags)
    reporters = [setup() for setup in setups]
    prepared = pipeline._prepare_dataset()
    report = next((report() for report in reporters if report), None)
    return {'rows': [token_rows(dataset) for dataset in prepared], 'report': report}


def start_preparing(flags, folder, *setups, env=None, **options):
    flags = {**OFFLINE, 'max_length': 256, 'output_dir': folder / 'out', 'add_version': False, **flags}
    return Job(prepare_main, flags, *setups, env={**caches(folder), **(env or {})}, **options)


def prepare(*args, **options):
    return start_preparing(*args, **options).wait()


def before_each_row(action):
    """A setup: `action()` runs wherever a row is tokenised during preparation, in workers too."""
    from swift.dataset import AddLengthPreprocessor

    from swift_guard.datasets.tokens import encoder

    def preceded(function):
        return lambda *args, **kwargs: (action(), function(*args, **kwargs))[1]

    AddLengthPreprocessor.preprocess = preceded(AddLengthPreprocessor.preprocess)
    encoder._encode = preceded(encoder._encode)


def sign_in(folder):
    """Leave this process's id in a folder. Returns the ids there."""
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    return signed_in(folder)


def signed_in(folder):
    return [int(path.name) for path in folder.glob('*')]
