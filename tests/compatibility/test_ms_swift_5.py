"""ms-swift 5 keeps the version 4 code, and adds a route of its own under `swift.dev`. It is not on PyPI.

So these tests add such a route to a copy of the installed ms-swift. The route's own training loop is left out.
"""

import pytest

from tests.harness.checkouts import checkout
from tests.harness.nodes import Nodes, run_python

NOTICE = "runs ms-swift 5's new training loop, which swift-guard's fixes do not reach"
NEW_ROUTE = """
import swift_guard
from swift.utils.torch_utils import init_process_group
print('ran with', swift_guard.active_patches(), hasattr(init_process_group, '__wrapped__'))
"""


@pytest.fixture(scope='module')
def version_5(tmp_path_factory):
    folder = tmp_path_factory.mktemp('version-5')
    env = checkout(folder, '5.0.0.dev0', {'cli/main.py': (r'subprocess\.run\(args\)', 'subprocess.Popen(args)')})
    (folder / 'swift/dev').mkdir()
    (folder / 'swift/dev/__init__.py').touch()
    (folder / 'swift/dev/sft.py').write_text(NEW_ROUTE)
    return {**env, 'USE_SWIFT_V5': 1}


def launch(env, *flags):
    return Nodes(['torchrun', '--standalone', '--nproc_per_node', 2, '-m', 'swift.dev.sft', *flags], env=env).wait()


def test_a_job_on_the_new_route_runs_unpatched_and_is_told_once(version_5):
    output = launch({**version_5, 'SWIFT_GUARD_BALANCE': 1}).succeeded().output
    assert output.count("ran with ['fla-modules', 'flash-attn-single-load'] False") == 2
    assert output.count(NOTICE) == 1
    assert 'SWIFT_GUARD_BALANCE=1 has no effect' in output


def test_a_job_on_the_new_route_is_stopped_if_it_would_restart_over_its_checkpoints(version_5, tmp_path):
    (tmp_path / 'checkpoint-8').mkdir()
    program = f'import sys; sys.argv += ["--output_dir", {str(tmp_path)!r}]; import swift.dev'
    assert run_python(program, env=version_5).returncode == 0
    assert 'holds checkpoints' in run_python(program, env={**version_5, 'SWIFT_GUARD_RESUME': 'auto'}).stderr


def test_the_version_4_code_keeps_the_patches_that_match(version_5):
    result = run_python('import swift, swift_guard; print(*swift_guard.active_patches())', env=version_5)
    assert 'dataset-once' in result.stdout.split()
    assert 'launcher-signals' not in result.stdout.split()  # its launcher starts the ranks in another way
    assert NOTICE not in result.stderr
