"""The options and the fixtures that all tests share. tests/harness/__init__.py has a map of the helpers."""

import argparse
import os
import zlib
from functools import cache
from importlib.util import find_spec

import pytest

from tests.harness import ROOT, datasets, fake_hopper, tiny_models
from tests.harness.backends import PORTABLE, Backend
from tests.harness.ranks import in_process
from tests.harness.training import BF16, EXACT, RESUMABLE

pytest.register_assert_rewrite('tests.harness.reference')

# The long tests in these files get the marker `alone`: `make test-long` runs them last, one at a time.
RUN_ALONE = [
    # These measure time or depend on timeouts, so they need idle cores.
    'tests/datasets/test_on_fuse.py',
    'tests/examples/test_on_slurm.py',
    'tests/supervision/test_soak.py',
    'tests/supervision/test_stall_warnings.py',
    'tests/telemetry/test_patch_slow_ranks.py',
    # These start jobs of 8 ranks or more, so they need the memory.
    'tests/examples/test_on_mindspeed.py',
    'tests/examples/test_on_real_te.py',
    'tests/examples/test_reported_jobs.py',
    'tests/preflight/test_mode.py',
    'tests/preflight/test_rehearse.py',
]

NO_AUDIO_PACKAGES = pytest.mark.skip(reason="Qwen's Omni models need the audio packages. Run: make install AUDIO=1")


def _parse_shard(text):
    """Return the index and the count in a value such as `3/10`."""
    index, count = map(int, text.split('/'))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError(f'{text} is not a shard. The index must be from 0 to {count - 1}.')
    return index, count


def pytest_addoption(parser):
    # An option of its own, so that `make test-long` leaves -m and -k free for the user.
    parser.addoption('--alone', choices=['only', 'exclude'], help='run only the tests marked `alone`, or the others')
    parser.addoption(
        '--shard',
        type=_parse_shard,
        metavar='INDEX/COUNT',
        help='divide the tests into COUNT shards, and run the shard INDEX, counted from 0',
    )


def _is_selected(item, config):
    """Return whether --alone and --shard select this test."""
    is_alone = item.get_closest_marker('alone') is not None
    if config.getoption('alone') == 'only' and not is_alone:
        return False
    if config.getoption('alone') == 'exclude' and is_alone:
        return False
    if config.getoption('shard') is None:
        return True
    index, count = config.getoption('shard')
    return zlib.crc32(item.nodeid.encode()) % count == index  # unlike hash(), this is the same in every process


@pytest.hookimpl(tryfirst=True)  # before pytest applies -m, which may name the marker
def pytest_collection_modifyitems(config, items):
    """Add the marker `alone`, skip the Omni models if they cannot be opened, and apply --alone and --shard."""
    selected = []
    deselected = []
    for item in items:
        file = item.nodeid.partition('::')[0]
        if file in RUN_ALONE and item.get_closest_marker('long'):
            item.add_marker('alone')
        if '_omni' in item.name and not find_spec('qwen_omni_utils'):
            item.add_marker(NO_AUDIO_PACKAGES)
        if _is_selected(item, config):
            selected.append(item)
        else:
            deselected.append(item)
    if deselected:
        config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_collection_finish(session):
    """Fail if tests for a GPU are selected and there is no GPU, so that `make gpu-check` cannot pass by skipping."""
    if any(item.get_closest_marker('accelerator') for item in session.items):
        import torch

        if not torch.cuda.is_available():
            pytest.exit('These tests need a CUDA GPU and none is visible. Nothing ran.', returncode=1)
        print(f'\nRunning on {torch.cuda.get_device_name()} with torch {torch.__version__}')


@pytest.fixture(scope='session', autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep the developer's settings and caches away from the tests, and use no network but loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith('SWIFT_GUARD_')]:
            patch.delenv(name)
        caches = tmp_path_factory.mktemp('caches')
        patch.setenv('MODELSCOPE_CACHE', str(caches / 'modelscope'))
        patch.setenv('HF_DATASETS_CACHE', str(caches / 'datasets'))
        patch.setenv('HF_HUB_OFFLINE', '1')
        patch.setenv('GLOO_SOCKET_IFNAME', 'lo' if os.path.exists('/sys/class/net/lo') else 'lo0')
        yield


@pytest.fixture(scope='module', autouse=True)
def skip_where_the_patch_is_off(request):
    """Skip a patch's tests if the installed releases turn it off. On the tested stack, none is skipped."""
    if not request.path.name.startswith('test_patch_'):
        return
    from swift_guard.patches import PATCHES
    from swift_guard.patching import status

    name = request.path.stem.removeprefix('test_patch_').replace('_', '-')
    patch_status = status.of(next(patch for patch in PATCHES if patch.name == name))
    if not patch_status.expected:
        pytest.skip(f'{name} is off here. {patch_status.reason}')


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
    """Return a function that builds a tiny model: `tiny('qwen3')` gives the flags that name it."""

    @cache
    def flags(family, seed=0):
        folder = tmp_path_factory.mktemp(family)
        in_process(tiny_models.build, family, folder, seed)
        return {'model': folder, 'model_type': family, 'template': 'qwen3_5' if '3_5' in family else 'chatml'}

    return flags


@pytest.fixture(scope='session')
def data(tmp_path_factory):
    """Return the paths of three datasets of 40 rows: `chat`, `preferences` and `images`."""
    folder = tmp_path_factory.mktemp('data')
    rows = {
        'chat': datasets.chat_rows(40),
        'preferences': datasets.preference_rows(40),
        'images': datasets.image_rows(40, folder),
    }
    return {name: datasets.write_jsonl(folder / f'{name}.jsonl', content) for name, content in rows.items()}


@pytest.fixture(scope='session')
def sft(tiny, data):
    """Return the flags of five SFT steps on a tiny Qwen3, which transformers can repeat exactly."""
    return {**EXACT, **tiny('qwen3'), 'dataset': data['chat']}


@pytest.fixture(scope='session')
def resumable(sft):
    """Return `sft` with a save at step 2. Three steps follow, because a wrong optimizer state shows from the second."""
    return {**sft, **RESUMABLE, 'lr': 1e-2, 'save_steps': 2, 'save_safetensors': False}


@pytest.fixture(scope='session')
def dpo(sft, data):
    """Return the flags of five DPO steps on a tiny Qwen3."""
    return {**sft, 'rlhf_type': 'dpo', 'dataset': data['preferences'], 'lr': 1e-4}


@pytest.fixture(scope='session')
def vision_sft(tiny, data):
    """Return the flags of five SFT steps on a tiny Qwen3.5 MoE, with images."""
    plugin = ROOT / 'tests/harness/vision_plugin.py'
    return {**EXACT, **tiny('qwen3_5_moe'), 'dataset': data['images'], 'external_plugins': plugin}


@pytest.fixture(scope='session')
def hopper(tmp_path_factory):
    """Return a function: `hopper(te_version)` gives the import path of a simulated H200 node."""
    return cache(lambda te_version: fake_hopper.build_node(tmp_path_factory.mktemp('hopper'), te_version))


@pytest.fixture(scope='session')
def backend(hopper):
    """Return a function: `backend(name).train` runs on the portable kernels or on that Transformer Engine release."""
    return lambda name: Backend(() if name == PORTABLE else hopper(name))


@pytest.fixture(scope='session')
def flash_sft(sft):
    """Return the flags of one SFT step in bf16, because the flash-attention kernels refuse fp32."""
    return {**sft, **BF16, 'train_iters': 1}


@pytest.fixture(scope='session')
def chat(tiny, data):
    """Return only the flags that preparing a dataset needs."""
    return {**tiny('qwen3'), 'dataset': data['chat']}


@pytest.fixture(scope='session')
def bench(tiny, backend, tmp_path_factory):
    """Return a `Bench`, which compares a parallel layout with one rank and with transformers."""
    from tests.matrix.bench import Bench  # only after its assertions are set to be rewritten

    return Bench(tiny, backend, tmp_path_factory.mktemp('matrix'))


@pytest.fixture(scope='session')
def ragged_bench(tiny, backend, tmp_path_factory):
    """Return a `Bench` whose rows have log-normal lengths, so they cannot be packed in twos."""
    from tests.matrix.bench import Bench

    return Bench(tiny, backend, tmp_path_factory.mktemp('ragged'), ragged=True)


@pytest.fixture(scope='session')
def prefix_bench(tiny, backend, tmp_path_factory):
    """Return a `Bench` whose rows begin with the same system prompt."""
    from tests.matrix.bench import Bench

    return Bench(tiny, backend, tmp_path_factory.mktemp('prefixes'), common_prefixes=True)
