"""What every supported stack must do. `make test-stacks` runs this file in each stack's own environment."""

import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import status
from tests.harness.nodes import Nodes
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import RESUMABLE, argv, logged_steps, resume_flags, train
from tests.stacks.definitions import CORE_PATCHES

pytestmark = pytest.mark.stack


def test_the_core_fixes_are_on():
    assert {patch.name for patch in PATCHES if patch.is_on()} >= set(CORE_PATCHES)


def test_no_patch_runs_on_unrecorded_code():
    """Otherwise every job on this stack is told that its ms-swift was not tested. `make docs` records the code."""
    assert [patch.name for patch in PATCHES if patch.is_on() and status.differs(patch)] == []


@pytest.mark.parametrize('method', ['sft', 'dpo'])
def test_two_ranks_match_transformers_and_resume(request, tmp_path, method):
    flags = {**request.getfixturevalue(method), **RESUMABLE, 'save_steps': 2}
    uninterrupted = train(flags, tmp_path / 'first', ranks=2)
    assert_matches(uninterrupted, reference_history(flags))

    # Naming the reference keeps the resume right on releases where `reference-model` is off.
    reference = {'ref_model': flags['model']} if method == 'dpo' else {}
    resuming = {**resume_flags(flags, uninterrupted.checkpoint(2)), **reference}
    assert train(resuming, tmp_path / 'second', ranks=2).losses == pytest.approx(uninterrupted.losses[2:], rel=1e-5)


def test_the_megatron_command_trains(sft, tmp_path):
    job = Nodes(['megatron', 'sft', *argv({**sft, 'output_dir': tmp_path})], ranks=2).wait().succeeded()
    assert job.output.count('is active: ') == 1
    losses = [step['loss'] for step in logged_steps(tmp_path)]
    assert losses == pytest.approx(reference_history(sft)['loss'], rel=1e-4)
