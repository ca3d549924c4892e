"""torch-jit-script: ms-swift can be imported with a torch that has no `torch.jit.script`."""

from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.releases import import_trainers, needs_fault
from tests.harness.training import without

pytestmark = needs_fault('torch-jit-script')
IMPORTS = 'from swift.megatron.trainers import MegatronDPOTrainer'


def test_ms_swift_can_be_imported():
    assert "has no attribute 'script'" in import_trainers(without('torch-jit-script')).stderr
    patched = import_trainers()
    assert patched.returncode == 0, patched.stderr


def test_other_code_sees_torch_as_it_is():
    assert run_python(f'{IMPORTS}; import torch; print(hasattr(torch.jit, "script"))', env=CPU_ENV).stdout == 'False\n'
