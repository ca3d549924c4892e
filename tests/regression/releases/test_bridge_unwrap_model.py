from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.releases import needs_fault
from tests.harness.training import without

pytestmark = needs_fault('bridge-unwrap-model')
IMPORTS = 'from swift.megatron.trainers import MegatronDPOTrainer'


def test_ms_swift_can_be_imported():
    assert (
        "cannot import name 'unwrap_model'"
        in run_python(IMPORTS, env={**CPU_ENV, **without('bridge-unwrap-model')}).stderr
    )
    patched = run_python(IMPORTS, env=CPU_ENV)
    assert patched.returncode == 0, patched.stderr
