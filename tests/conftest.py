import os
from functools import cache

import pytest

from tests.harness import ROOT, datasets, fake_hopper, tiny_models
from tests.harness.backends import PORTABLE, Backend
from tests.harness.ranks import in_process
from tests.harness.training import BF16, EXACT, RESUMABLE

pytest.register_assert_rewrite('tests.harness.reference')


def pytest_collection_finish(session):
    if any(item.get_closest_marker('accelerator') for item in session.items):
        import torch

        if not torch.cuda.is_available():
            pytest.exit('These tests need a CUDA GPU and none is visible. Nothing ran.', returncode=1)
        print(f'\nRunning on {torch.cuda.get_device_name()} with torch {torch.__version__}')


@pytest.fixture(scope='session', autouse=True)
def isolated_environment(tmp_path_factory):
    """No setting of the developer's, no cache of theirs and no host but loopback."""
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
    """On another stack, a patch may be off because of the installed releases. On the tested stack, none is."""
    if not request.path.name.startswith('test_patch_'):
        return
    from swift_guard.patches import PATCHES
    from swift_guard.patching import status

    name = request.path.stem.removeprefix('test_patch_').replace('_', '-')
    found = status.of(next(patch for patch in PATCHES if patch.name == name))
    if not found.expected:
        pytest.skip(f'{name} is off here. {found.reason}')


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
    """tiny('qwen3') gives the flags that name that model."""

    @cache
    def flags(family, seed=0):
        folder = tmp_path_factory.mktemp(family)
        in_process(tiny_models.build, family, folder, seed)
        return {'model': folder, 'model_type': family, 'template': 'qwen3_5' if '3_5' in family else 'chatml'}

    return flags


@pytest.fixture(scope='session')
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp('data')
    rows = {
        'chat': datasets.chat_rows(40),
        'preferences': datasets.preference_rows(40),
        'images': datasets.image_rows(40, folder),
    }
    return {name: datasets.write_jsonl(folder / f'{name}.jsonl', content) for name, content in rows.items()}


@pytest.fixture(scope='session')
def sft(tiny, data):
    return {**EXACT, **tiny('qwen3'), 'dataset': data['chat']}


@pytest.fixture(scope='session')
def resumable(sft):
    """Saves at step 2, with three steps to go: a wrong optimizer state shows from the second."""
    return {**sft, **RESUMABLE, 'lr': 1e-2, 'save_steps': 2, 'save_safetensors': False}


@pytest.fixture(scope='session')
def dpo(sft, data):
    return {**sft, 'rlhf_type': 'dpo', 'dataset': data['preferences'], 'lr': 1e-4}


@pytest.fixture(scope='session')
def vision_sft(tiny, data):
    plugin = ROOT / 'tests/harness/vision_plugin.py'
    return {**EXACT, **tiny('qwen3_5_moe'), 'dataset': data['images'], 'external_plugins': plugin}


@pytest.fixture(scope='session')
def hopper(tmp_path_factory):
    """hopper(te_version) gives the import path of a simulated H200 node."""
    return cache(lambda te_version: fake_hopper.build_node(tmp_path_factory.mktemp('hopper'), te_version))


@pytest.fixture(scope='session')
def backend(hopper):
    """backend(name).train runs on the portable kernels or on that release of Transformer Engine."""
    return lambda name: Backend(() if name == PORTABLE else hopper(name))


@pytest.fixture(scope='session')
def flash_sft(sft):
    """One step in bf16, which is what the flash kernels accept."""
    return {**sft, **BF16, 'train_iters': 1}


@pytest.fixture(scope='session')
def chat(tiny, data):
    """Only what preparing a dataset needs."""
    return {**tiny('qwen3'), 'dataset': data['chat']}


@pytest.fixture(scope='session')
def bench(tiny, backend, tmp_path_factory):
    from tests.matrix.bench import Bench  # only after its assertions are set to be rewritten

    return Bench(tiny, backend, tmp_path_factory.mktemp('matrix'))


@pytest.fixture(scope='session')
def ragged_bench(tiny, backend, tmp_path_factory):
    """With rows of log-normal lengths, which cannot be packed in twos."""
    from tests.matrix.bench import Bench

    return Bench(tiny, backend, tmp_path_factory.mktemp('ragged'), ragged=True)
