"""`swift-guard audit` finds runs, judges them by their releases and patches, and survives any folder."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from swift_guard.audit import releases, runs
from swift_guard.cli.main import main
from swift_guard.run import completion
from tests.harness import console_samples, released
from tests.harness.auditing import audit_of, flagged
from tests.test_docs import DOCS

DENSE = {
    'model_type': 'qwen3',
    'task_type': 'causal_lm',
    'tuner_type': 'full',
    'finetune': True,
    'calculate_per_token_loss': True,
    'clip_grad': 0.0,
    'padding_free': True,
    'swift_version': '4.6.0',
    'model_info': 'ModelInfo(is_moe_model=False, is_multimodal=False)',
    'tensor_model_parallel_size': 1,
    'expert_tensor_parallel_size': 1,
}
# With megatron-core before 0.19, this layout gives wrong expert gradients.
WRONG_MOE = {
    **DENSE,
    'model_type': 'qwen3_moe',
    'model_info': 'ModelInfo(is_moe_model=True, is_multimodal=False)',
    'tensor_model_parallel_size': 2,
    'sequence_parallel': True,
}
OLD_CORE = {'megatron-core': '0.16.1'}
NEW_CORE = {'megatron-core': '0.19.2'}


def write_run(folder, flags, **record):
    """Write a run's args.json and, if `record` has any key, its swift_guard.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / 'args.json').write_text(json.dumps(flags))
    if record:
        (folder / 'swift_guard.json').write_text(json.dumps({'format_version': 1, 'patches': [], **record}))
    return folder


@pytest.fixture
def audit(capsys):
    """Return a function that runs the command, and returns its exit code and its output."""

    def run(*words):
        capsys.readouterr()
        code = main(['audit', *map(str, words)])
        printed = capsys.readouterr()
        if '--json' in words:
            return code, json.loads(printed.out)
        return code, printed.out + printed.err

    return run


def test_only_a_serious_fault_gives_exit_code_1(audit, tmp_path):
    write_run(tmp_path / 'dense', DENSE)
    assert audit(tmp_path)[0] == 0

    write_run(tmp_path / 'a/b/v0-20260101-000000', WRONG_MOE, versions=OLD_CORE)
    code, report = audit('--json', tmp_path)
    assert code == 1
    assert report['format_version'] == 1
    assert [run['serious'] for run in report['runs']] == [True, False]
    assert report['runs'][0]['faults'][0]['remedy'] == 'train again'


def test_the_worst_fault_comes_first(tmp_path):
    write_run(tmp_path, {**WRONG_MOE, 'clip_grad': 1.0}, versions=OLD_CORE)
    severities = [fault['severity'] for fault in audit_of(tmp_path)['faults']]
    assert severities[0] == 'serious'
    assert 'serious' not in severities[1:]
    assert len(severities) > 1


def test_a_run_with_the_patch_on_is_clear(tmp_path):
    write_run(tmp_path, WRONG_MOE, versions=OLD_CORE, patches=['expert-gradients'])
    assert 'expert-gradients' not in flagged(tmp_path)
    assert 'expert-gradients' in [finding['patch'] for finding in audit_of(tmp_path)['corrected']]


def test_the_manual_shows_what_the_command_prints(audit, tmp_path, monkeypatch):
    run = write_run(tmp_path / 'output/v0-20260514-093012', {**WRONG_MOE, 'clip_grad': 1.0})
    assert 'never trained' in audit(run)[1]
    (run / 'logging.jsonl').touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(releases, 'installed_version', OLD_CORE.get)
    _, output = audit('output')
    for page in (DOCS / 'earlier-runs.md', DOCS / 'zh/earlier-runs.md'):
        assert console_samples.matches(console_samples.of(page)['swift-guard audit output'], output), output


# Releases


def assumption_about_core(report):
    return next((each for each in report['assumed_releases'] if each['library'] == 'megatron-core'), None)


@pytest.mark.parametrize('installed, is_affected', [(OLD_CORE, True), (NEW_CORE, False)])
def test_an_unrecorded_release_is_taken_from_the_environment(tmp_path, monkeypatch, installed, is_affected):
    monkeypatch.setattr(releases, 'installed_version', installed.get)
    report = audit_of(write_run(tmp_path, WRONG_MOE))
    assert report['serious'] == is_affected
    # The assumption is named also where it clears the run.
    assert assumption_about_core(report)['source'] == 'environment'
    assert 'expert-gradients' in assumption_about_core(report)['patches']


def test_the_option_names_another_release(audit, tmp_path):
    write_run(tmp_path, WRONG_MOE)
    assert audit(tmp_path, '--release', 'megatron-core==0.16.1')[0] == 1
    code, output = audit(tmp_path, '--release', 'megatron_core=0.19.2')
    assert code == 0
    assert 'assumes megatron-core 0.19.2, as --release says' in ' '.join(output.split())


def test_a_recorded_release_beats_the_option(tmp_path):
    report = audit_of(write_run(tmp_path, WRONG_MOE, versions=OLD_CORE), NEW_CORE)
    assert report['serious']
    assert assumption_about_core(report) is None


def test_without_any_release_the_fault_is_only_possible(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, 'installed_version', {}.get)
    report = audit_of(write_run(tmp_path, WRONG_MOE))
    assert 'expert-gradients' in flagged(tmp_path)
    assert not report['serious']
    assert assumption_about_core(report)['source'] == 'unknown'


def test_a_run_that_depends_on_no_release_names_none(tmp_path):
    assert audit_of(write_run(tmp_path, DENSE))['assumed_releases'] == []


@pytest.mark.parametrize('value', ['0.16.1', 'megatron==0.16.1', 'megatron-core==new'])
def test_a_wrong_option_is_a_usage_error(audit, tmp_path, value):
    with pytest.raises(SystemExit, match='2'):
        audit(tmp_path, '--release', value)


# Checkpoints and resumes


def test_a_run_is_listed_once_with_its_checkpoints_and_links(audit, tmp_path):
    run = write_run(tmp_path / 'run', DENSE)
    write_run(run / 'checkpoint-5', DENSE)
    write_run(run / 'checkpoint-5-merged', DENSE)
    (run / 'last-checkpoint').symlink_to('checkpoint-5')
    (run / 'circle').symlink_to(tmp_path)
    (run / 'itself').symlink_to('itself')
    (tmp_path / 'shortcut').symlink_to(run)
    _, report = audit('--json', tmp_path, run)
    assert [each['folder'] for each in report['runs']] == [str(run)]
    assert report['skipped'] == []


def test_a_moved_checkpoint_remembers_its_patches(tmp_path):
    unpatched = write_run(tmp_path / 'unpatched', WRONG_MOE)
    assert 'expert-gradients' in flagged(unpatched, OLD_CORE)

    patched = write_run(tmp_path / 'patched', WRONG_MOE)
    completion.finish(patched, record={'patches': ['expert-gradients'], 'versions': OLD_CORE})
    assert 'expert-gradients' not in flagged(patched, OLD_CORE)


@pytest.mark.parametrize('first_patches, is_affected', [([], True), (['expert-gradients'], False)])
def test_a_resumed_run_has_the_faults_of_the_run_before(tmp_path, first_patches, is_affected):
    first = write_run(tmp_path / 'first', WRONG_MOE, versions=OLD_CORE, patches=first_patches)
    checkpoint = write_run(first / 'checkpoint-5', WRONG_MOE)
    resuming = {**WRONG_MOE, 'finetune': False, 'mcore_model': str(checkpoint)}
    second = write_run(tmp_path / 'second', resuming, versions=OLD_CORE, patches=['expert-gradients'])
    assert (f'continues {checkpoint}' in flagged(second).get('expert-gradients', '')) == is_affected


def test_a_checkpoint_that_resumes_itself_ends_the_search(tmp_path):
    write_run(tmp_path, {**WRONG_MOE, 'finetune': False, 'mcore_model': str(tmp_path)})
    assert list(flagged(tmp_path, OLD_CORE)).count('expert-gradients') == 1


@pytest.mark.parametrize('archive', sorted(released.ARCHIVES.glob('*.tar.xz')), ids=lambda path: path.name)
def test_the_folders_of_earlier_releases_are_read(archive, tmp_path):
    report = audit_of(released.unpack(archive, tmp_path) / 'out')
    assert report['with_swift_guard']
    assert not report['serious']


# Damaged and foreign folders


def with_file(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def with_flags(**changes):
    return lambda folder: write_run(folder, {**DENSE, **changes})


def as_pipe(folder):
    (folder / 'args.json').unlink()
    os.mkfifo(folder / 'args.json')


@pytest.mark.parametrize(
    'damage, reason',
    [
        (with_file('args.json', b''), 'damaged'),
        (with_file('args.json', b'{"model": "a'), 'damaged'),
        (with_file('args.json', b'\xff\x00\x80'), 'damaged'),
        (with_file('args.json', b'[' * 100_000), 'damaged'),
        (with_file('args.json', b'[1]'), 'damaged'),
        (as_pipe, 'damaged'),
        (with_file('args.json', b'{"model_type": "qwen3", "learning_rate": 1}'), "not from ms-swift's `megatron`"),
        (with_flags(tensor_model_parallel_size='two'), "tensor_model_parallel_size is 'two'"),
        (with_flags(swift_version='3.12.1'), 'ms-swift 3.12.1'),
        (with_file('swift_guard.json', b'{"patc'), 'unknown which patches were on'),
        (with_file('swift_guard.json', b'{"patches": 3}'), 'unknown which patches were on'),
        (with_file('swift_guard.json', b'{"format_version": 2}'), 'newer swift-guard'),
        (lambda folder: (folder / 'args.json').rename(folder / 'logging.jsonl'), 'first node'),
    ],
)
def test_a_bad_folder_gets_one_line_and_the_rest_go_on(audit, tmp_path, damage, reason):
    damage(write_run(tmp_path / 'bad', DENSE))
    assert audit(tmp_path)[0] == 0

    write_run(tmp_path / 'wrong', WRONG_MOE, versions=OLD_CORE)
    code, output = audit(tmp_path)
    assert code == 1
    (line,) = (line for line in output.splitlines() if str(tmp_path / 'bad') in line)
    assert reason in line


@pytest.mark.parametrize('value', [None, True, -1, 1e400, 'text', '\0', [], [[]], {'a': 1}])
def test_no_value_of_any_flag_ends_the_command(audit, tmp_path, value):
    real_flags = json.loads(
        (released.unpack(max(released.ARCHIVES.glob('*.xz')), tmp_path) / 'out/args.json').read_text()
    )
    shutil.rmtree(tmp_path)
    for name in real_flags:
        short_flags = {**real_flags, 'model_meta': None, 'finetune': False, name: value}
        write_run(tmp_path / name, short_flags)
    _, report = audit('--json', tmp_path)
    assert len(report['runs']) + len(report['skipped']) == len(real_flags)


def test_a_missing_path(audit, tmp_path):
    code, output = audit(tmp_path / 'typo')
    assert code == 2
    assert 'does not exist' in output

    code, output = audit(tmp_path / 'typo', write_run(tmp_path / 'run', DENSE))
    assert code == 0
    assert 'typo: not audited' in output


def test_a_path_without_runs_says_so(audit, tmp_path):
    assert 'No run was found' in audit(tmp_path)[1]


def test_the_search_has_a_depth_limit(audit, tmp_path):
    write_run(tmp_path.joinpath(*'d' * runs.MAX_DEPTH), DENSE)
    write_run(tmp_path.joinpath(*'e' * (runs.MAX_DEPTH + 1)), DENSE)
    _, report = audit('--json', tmp_path)
    assert len(report['runs']) == 1
    assert 'levels deep' in report['skipped'][0]['reason']


def test_the_users_text_cannot_control_the_terminal(audit, tmp_path):
    write_run(tmp_path / 'a\x1b[2J\nb', {**DENSE, 'model_type': '\x1b[31m\ud800'})
    _, output = audit(tmp_path)
    assert '\x1b' not in output
    assert r'a\x1b[2J\nb' in output


# An audit event of Python shows each of the things that the command must not do.
WATCHED_COMMAND = """
import os, sys

def refuse(event, arguments):
    writes = event == 'open' and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(('pickle.', 'socket.connect', 'socket.getaddrinfo', 'subprocess.', 'os.mkdir')):
        os._exit(10)

sys.addaudithook(refuse)
from swift_guard.cli.main import main
code = main(sys.argv[1:])
sys.exit(11 if {'torch', 'transformers', 'swift'} & sys.modules.keys() else code)
"""


def test_the_command_only_reads_and_imports_no_torch(tmp_path):
    released.unpack(max(released.ARCHIVES.glob('*.xz')), tmp_path)
    (tmp_path / 'out/swift_guard.json').unlink()
    watched = [sys.executable, '-B', '-c', WATCHED_COMMAND]
    assert subprocess.run([*watched, 'audit', tmp_path], capture_output=True).returncode == 0
    # The control: `report --html` writes a file.
    assert subprocess.run([*watched, 'report', tmp_path / 'out', '--html', tmp_path / 'page']).returncode == 10
