"""async-save-module: ms-swift can be imported with megatron-core 0.21, and `--async_save true` is refused."""

from tests.harness.releases import import_trainers, needs_fault
from tests.harness.training import train, without

pytestmark = needs_fault('async-save-module')


def test_ms_swift_can_be_imported():
    assert "strategies.async_utils'" in import_trainers(without('async-save-module')).stderr
    patched = import_trainers()
    assert patched.returncode == 0, patched.stderr


def test_the_one_flag_that_needs_the_module_is_refused(sft, tmp_path):
    (error,) = train({**sft, 'async_save': True}, tmp_path).job.errors
    assert "Leave the flag out, or run `pip install 'megatron-core<0.21'`" in error
