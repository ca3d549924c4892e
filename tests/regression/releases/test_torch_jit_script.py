from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.releases import assert_fixes_the_import, needs_fault

pytestmark = needs_fault('torch-jit-script')
IMPORTS = 'from swift.megatron.trainers import MegatronDPOTrainer'


def test_ms_swift_can_be_imported():
    assert_fixes_the_import('torch-jit-script', "has no attribute 'script'")


def test_other_code_sees_torch_as_it_is():
    assert run_python(f'{IMPORTS}; import torch; print(hasattr(torch.jit, "script"))', env=CPU_ENV).stdout == 'False\n'
