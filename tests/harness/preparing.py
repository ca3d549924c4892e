"""Run only the dataset preparation of upstream's pipelines, on forked ranks."""

import itertools
import os
from pathlib import Path

from tests.harness.ranks import Job
from tests.harness.training import OFFLINE, argv

# With these patches off, a local file goes through the `datasets` library's cache, as folders and hub datasets do.
OWN_READING = ('dataset-reader', 'tokenise-once')


def caches(folder):
    """Return the environment that puts both dataset caches in this folder."""
    return {'MODELSCOPE_CACHE': folder / 'modelscope', 'HF_DATASETS_CACHE': folder / 'huggingface'}


def new_pipeline(flags):
    """Return upstream's pipeline for these flags. Call this in a rank.

    The extra flag `command` chooses it. The default is `megatron sft`, or `megatron rlhf` if there is an `rlhf_type`.
    """
    import datasets.config
    from swift.megatron.pipelines.train import pretrain, rlhf, sft
    from swift.pipelines.train import SwiftRLHF, SwiftSft

    datasets.config.HF_DATASETS_CACHE = Path(os.environ['HF_DATASETS_CACHE'])  # the library read the variable at import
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
    """Return the token ids of the first 200 items as the trainer would get them. Each item is a list of samples."""
    if dataset is None:
        return None
    rows = (dataset[index] for index in range(len(dataset))) if hasattr(dataset, '__len__') else iter(dataset)
    packs = (row if isinstance(row, list) else [row] for row in itertools.islice(rows, 200))
    return [[{key: sample[key] for key in sample if key.endswith('input_ids')} for sample in pack] for pack in packs]


def prepare_main(flags, *setups):
    """Prepare the datasets in this rank. Return their `rows`, and the first result of a setup as `report`."""
    pipeline = new_pipeline(flags)
    reporters = [setup() for setup in setups]
    prepared = pipeline._prepare_dataset()
    report = next((report() for report in reporters if report), None)
    return {'rows': [token_rows(dataset) for dataset in prepared], 'report': report}


def start_preparing(flags, folder, *setups, env=None, **options):
    """Start preparing on forked ranks, with the caches in this folder, and return the `Job`."""
    flags = {**OFFLINE, 'max_length': 256, 'output_dir': folder / 'out', 'add_version': False, **flags}
    return Job(prepare_main, flags, *setups, env={**caches(folder), **(env or {})}, **options)


def prepare(*args, **options):
    """Run `start_preparing`, wait, and return the finished `Job`."""
    return start_preparing(*args, **options).wait()


def before_each_row(action):
    """Set up a job to call `action` before each row is tokenised during preparation, also in worker processes."""
    from swift.dataset import AddLengthPreprocessor

    from swift_guard.datasets.tokens import encoder

    def preceded(function):
        return lambda *args, **kwargs: (action(), function(*args, **kwargs))[1]

    AddLengthPreprocessor.preprocess = preceded(AddLengthPreprocessor.preprocess)
    encoder._encode = preceded(encoder._encode)


def sign_in(folder):
    """Record this process's id in a folder, and return all ids that are recorded there."""
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    return signed_in(folder)


def signed_in(folder):
    """Return the ids of the processes that have called `sign_in` on this folder."""
    return [int(path.name) for path in folder.glob('*')]
