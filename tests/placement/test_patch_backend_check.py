"""backend-check: a missing accelerator or Transformer Engine gets an error that names the remedy."""

from importlib.util import find_spec

import pytest

from tests.harness.nodes import run_python
from tests.harness.training import train, without

NO_GPU = {'CUDA_VISIBLE_DEVICES': ''}
ONE_GPU = 'import torch; torch.cuda.is_available = lambda: True\n'
IMPORT = 'from swift.megatron import megatron_sft_main'

needs_no_te = pytest.mark.skipif(bool(find_spec('transformer_engine')), reason='Transformer Engine is installed')


@needs_no_te
def test_unpatched_dies_in_an_import_and_names_no_remedy():
    result = run_python(IMPORT, env={**NO_GPU, **without('backend-check')})
    assert result.returncode == 1
    assert 'SWIFT_GUARD' not in result.stderr.splitlines()[-1]


@needs_no_te
@pytest.mark.parametrize('machine, remedy', [('', 'SWIFT_GUARD_DEVICE=cpu'), (ONE_GPU, 'SWIFT_GUARD_KERNELS=torch')])
def test_the_error_says_what_to_set(machine, remedy):
    assert remedy in run_python(machine + IMPORT, env=NO_GPU).stderr.splitlines()[-1]


@pytest.mark.long
def test_portable_kernels_do_not_choose_the_cpu_silently(sft, tmp_path):
    run = train(sft, tmp_path, env={'SWIFT_GUARD_DEVICE': 'auto', 'SWIFT_GUARD_KERNELS': 'torch'})
    assert 'set SWIFT_GUARD_DEVICE=cpu' in run.job.errors[0]
