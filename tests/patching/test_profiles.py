"""SWIFT_GUARD_PROFILE, SWIFT_GUARD_ENABLE and SWIFT_GUARD_DISABLE choose which patches run."""

import ast
import math
import signal
import sys
import threading
import traceback

import pytest

from scripts.locations import source_of
from swift_guard.activation import installation
from swift_guard.cli.main import main
from swift_guard.patches import PATCHES, check_chosen_names
from tests.harness import ROOT, datasets, long
from tests.harness.examples import LAYOUT, flags_of
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import BF16, patches_on, train

GROUP_OF = {patch.name: patch.group for patch in PATCHES}
CORE = {'SWIFT_GUARD_PROFILE': 'core'}


def groups_on():
    return {GROUP_OF[name] for name in patches_on()}


@pytest.fixture
def choose(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f'SWIFT_GUARD_{name}', value)
        return set(patches_on())

    return set_variables


def test_each_profile_has_its_groups(choose):
    assert len(groups_on()) == 6
    choose(PROFILE='correctness')
    assert groups_on() == {'core', 'results', 'crashes'}
    choose(PROFILE='core')
    assert groups_on() == {'core'}


def test_enable_adds_a_patch_with_what_it_requires_or_a_group(choose):
    core = choose(PROFILE='core')
    assert choose(ENABLE='preemption') - core == {'preemption', 'watchdog'}
    choose(ENABLE='crashes')
    assert groups_on() == {'core', 'crashes'}


def test_a_name_counts_before_its_group(choose):
    assert 'watchdog' not in choose(DISABLE='supervision')
    assert 'watchdog' in choose(ENABLE='watchdog')
    assert choose(DISABLE='all') == {'watchdog'}
    assert 'watchdog' not in choose(DISABLE='watchdog', ENABLE='supervision')


def test_a_setting_turns_on_its_patches_under_any_profile(choose):
    core = choose(PROFILE='core')
    assert choose(RESUME='auto') - core == {'auto-resume', 'resume-position', 'whole-checkpoints'}
    assert installation.setting_warnings() == []


def test_enabling_a_patch_that_stays_off_gets_a_warning(choose):
    choose(ENABLE='balance')
    assert installation.setting_warnings() == [
        'SWIFT_GUARD_ENABLE names balance, but that patch is off. SWIFT_GUARD_BALANCE=1 turns it on.'
    ]


def test_a_mistyped_group_is_refused(choose):
    choose(ENABLE='result')
    with pytest.raises(RuntimeError, match='SWIFT_GUARD_ENABLE names .* Did you mean results?'):
        check_chosen_names()


def test_the_list_has_one_line_per_patch_and_detail_on_request(capsys):
    assert main(['patches']) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(PATCHES) + 6
    assert main(['patches', 'watchdog']) == 0
    assert 'Stops a job when: No rank makes progress' in capsys.readouterr().out


def test_a_patch_that_raises_or_deletes_declares_it():
    # The first only explains an exception that ends the job anyway.
    undeclared = {'attention-errors'}
    for patch in PATCHES:
        source = ast.unparse(ast.parse((ROOT / source_of(patch.name)).read_text()))
        if 'raise SwiftGuardError' in source and patch.name not in undeclared:
            assert patch.stops_job, patch.name
        if 'rmtree(' in source:
            assert patch.deletes, patch.name


def watch_the_forward_pass():
    """The rank's result is what it finds inside its last forward pass."""
    import psutil
    from mcore_bridge.model import GPTModel

    forward, seen = GPTModel.forward, {}

    def watched(*args, **kwargs):
        modules = (frame.f_globals['__name__'] for frame, _ in traceback.walk_stack(sys._getframe()))
        names = (name.partition('.patch_')[2].replace('_', '-') for name in modules if name.startswith('swift_guard.'))
        seen['groups'] = {GROUP_OF[name] for name in names if name in GROUP_OF}
        seen['threads'] = sum(type(thread).__name__ != 'TMonitor' for thread in threading.enumerate())  # tqdm's
        seen['children'] = len(psutil.Process().children())
        seen['handlers'] = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
        return forward(*args, **kwargs)

    GPTModel.forward = watched
    return lambda: seen


def test_correctness_adds_no_process_thread_or_signal_handler(sft, tmp_path):
    def observe(name, env):
        run = train(sft, tmp_path / name, watch_the_forward_pass, ranks=2, env=env)
        assert_matches(run, reference_history(sft))
        return [{key: value for key, value in seen.items() if key != 'groups'} for seen in run.job.results]

    unpatched = observe('unpatched', {'SWIFT_GUARD_DISABLE': 'all'})
    assert observe('correctness', {'SWIFT_GUARD_PROFILE': 'correctness'}) == unpatched
    assert observe('full', {}) != unpatched


@pytest.mark.parametrize(
    'script, family',
    [
        ('qwen3_8b_dpo_8_npus.sh', 'qwen3'),
        long('qwen3_5_moe_2_nodes.sh', 'qwen3_5_moe'),
        long('qwen3_5_moe_4_nodes.sh', 'qwen3_5_moe'),
    ],
)
def test_core_trains_the_example_jobs_with_no_other_wrapper(tiny, tmp_path, script, family):
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.preference_rows(16))
    flags = {**flags_of(script, tiny(family), dataset), **BF16, **dict.fromkeys(LAYOUT), 'split_dataset_ratio': 0}
    flags.update(global_batch_size=8, num_train_epochs=1, tensor_model_parallel_size=2, sequence_parallel=True)
    run = train(flags, tmp_path / 'out', watch_the_forward_pass, ranks=2, env=CORE)
    assert len(run.losses) == 2
    assert all(map(math.isfinite, run.losses))
    assert [seen['groups'] for seen in run.job.results] == [{'core'}] * 2
    assert {GROUP_OF[name] for name in run.record['patches']} == {'core'}
