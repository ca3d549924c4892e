"""An automatically resumed job continues one W&B or SwanLab run. The libraries are real, and the servers are mocks."""

import json
import shutil
import sys

import pytest

import swift_guard
from tests.harness import faults, long, trackers
from tests.harness.ranks import run_ranks
from tests.harness.training import logged_steps, megatron_main, without

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}
WARNING = '[WARNING:swift-guard]'


@pytest.fixture(params=list(trackers.SERVERS))
def server(request, tmp_path):
    with trackers.SERVERS[request.param](tmp_path / 'home') as server:
        yield server


def train(server, flags, output_dir, *setups, env=(), **options):
    """Run a real job that reports to this server."""
    flags = {**flags, 'report_to': server.name, 'output_dir': output_dir}
    env = {**server.env, **AUTO, **dict(env)}
    return run_ranks(trackers.with_library, server.name, megatron_main, flags, *setups, env=env, **options)


@pytest.mark.parametrize('server', ['swanlab', long('wandb')], indirect=True)
def test_a_resumed_job_continues_its_run(server, resumable, tmp_path):
    job = {**resumable, 'train_iters': 4}
    out = tmp_path / 'out'
    crashed = train(server, job, out, faults.in_step(4, faults.explode))
    assert 'a made-up fault' in crashed.errors[0]
    shutil.copytree(out, tmp_path / 'copy', symlinks=True, ignore=shutil.ignore_patterns('wandb'))

    train(server, job, tmp_path / 'copy', env=without('tracker-run')).succeeded()
    first, unpatched = server.runs.values()
    assert first.steps == [1, 2, 3]
    assert unpatched.steps == [3, 4]
    assert 'swift_guard' not in unpatched.config

    resumed = train(server, job, out).succeeded()
    assert len(server.runs) == 2
    assert first.steps == [1, 2, 3, 4]
    assert first.losses[2:] == unpatched.losses
    assert 'continuing the run' in resumed.output

    record = json.loads((out / 'swift_guard.json').read_text())
    entry = first.config['swift_guard']
    assert entry['version'] == swift_guard.__version__
    assert entry['profile'] == 'full'
    assert entry['patches'] == record['patches']
    assert entry['settings'] == record['settings']


@pytest.mark.long
@pytest.mark.parametrize('server', ['wandb'], indirect=True)
def test_the_last_rank_may_be_on_another_node_after_the_resume(server, resumable, tmp_path):
    job = {**resumable, 'add_version': True}
    out = tmp_path / 'out'
    train(server, job, out, faults.in_step(4, faults.explode))
    resumed = train(server, job, out, nodes=2).succeeded()
    assert 'continuing the run' not in resumed.log(0)
    assert 'continuing the run' in resumed.log(1)

    (run,) = server.runs.values()
    (run_folder,) = out.glob('v*')
    assert run.steps == [1, 2, 3, 4, 5]
    assert run.losses[-1][1] == pytest.approx(logged_steps(run_folder)[-1]['loss'])


class Launches:
    """Launches of one job, each of which only creates ms-swift's real callback and logs through it."""

    def __init__(self, server, folder):
        self.server = server
        self.folder = folder
        self.id_file = folder / f'swift_guard_{server.name}.json'

    def launch(self, start, losses, *setups, env=(), **flags):
        """Log losses from the step after `start` on, and return what was printed."""
        self.folder.mkdir(exist_ok=True)
        if start:
            (self.folder / f'checkpoint-{start}').mkdir(exist_ok=True)
        name = self.server.name
        arguments = (name, self.folder, start, losses, flags, *setups)
        env = {**self.server.env, **AUTO, **dict(env)}
        return run_ranks(trackers.with_library, name, trackers.log_steps, *arguments, env=env).succeeded().output

    def steps_by_run(self):
        return [run.steps for run in self.server.runs.values()]

    def variables(self, **values):
        """Return environment variables, with the library's prefix before each name."""
        return {f'{self.server.name.upper()}_{name}': value for name, value in values.items()}


@pytest.fixture
def job(server, tmp_path):
    return Launches(server, tmp_path / 'out')


@pytest.mark.long
def test_repeated_steps_keep_their_first_values_and_the_config_is_the_latest(job):
    job.launch(0, [1.0, 2.0, 3.0, 4.0], micro_batch_size=1)
    changed = {'SWIFT_GUARD_GRACE': 77, 'HF_TOKEN': 'a-secret'}
    output = job.launch(2, [30.0, 40.0, 50.0], env=changed, micro_batch_size=2, hub_token='a-secret')

    (run,) = job.server.runs.values()
    assert run.losses == [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0), (5, 50.0)]
    assert WARNING not in output
    assert 'Tried to log to step' not in output
    if job.server.name == 'wandb':
        assert 'already reaches step 4' in output

    assert run.config['micro_batch_size'] == 2
    assert run.config['swift_guard']['settings']['SWIFT_GUARD_GRACE'] == 77
    stored = json.dumps(run.config) + job.id_file.read_text()
    assert 'a-secret' not in stored
    assert job.server.env['SWANLAB_API_KEY'] not in stored


@pytest.mark.long
def test_nothing_changes_without_the_setting(job):
    job.launch(0, [1.0, 2.0], env={'SWIFT_GUARD_RESUME': 'off'})
    assert not job.id_file.exists()
    assert 'no earlier launch has stored the id' in job.launch(2, [3.0])
    job.launch(3, [4.0], env={'SWIFT_GUARD_RESUME': 'off'})
    assert job.steps_by_run() == [[1, 2], [3], [4]]
    assert ['swift_guard' in run.config for run in job.server.runs.values()] == [False, True, False]


@pytest.mark.long
def test_a_launch_from_step_0_starts_the_run_that_later_launches_continue(job):
    job.launch(0, [1.0])
    job.launch(0, [10.0, 20.0])
    job.launch(2, [30.0])
    assert job.steps_by_run() == [[1], [1, 2, 3]]


@pytest.mark.long
def test_a_changed_project_gets_a_new_run(job):
    job.launch(0, [1.0])
    output = job.launch(1, [2.0], **{f'{job.server.name}_project': 'other'})
    assert "from 'megatron-swift' to 'other'" in output
    assert [run.project for run in job.server.runs.values()] == ['megatron-swift', 'other']


@pytest.mark.long
def test_a_deleted_run_is_replaced(job):
    job.launch(0, [1.0])
    (run_id,) = job.server.runs
    job.server.delete(run_id)
    assert f'could not continue the run {run_id}' in job.launch(1, [2.0])
    job.launch(2, [3.0])
    assert job.steps_by_run() == [[2, 3]]
    assert job.server.refusals <= 1  # a library that keeps retrying would delay the job's start and its exit


@pytest.mark.long
def test_the_users_variables_win(job):
    job.launch(0, [1.0])
    own_id = 'a' * 21
    output = job.launch(1, [2.0], env=job.variables(RUN_ID=own_id, RESUME='allow'))
    assert 'RUN_ID is set, so swift-guard does not choose the run' in output
    job.launch(2, [3.0], env=job.variables(RESUME='never'))
    assert job.steps_by_run() == [[1], [2], [3]]
    assert 'swift_guard' in job.server.runs[own_id].config


def start_own_run():
    sys.modules['wandb'].init(project='own')


@pytest.mark.long
@pytest.mark.parametrize('server', ['wandb'], indirect=True)  # with swanlab, unpatched ms-swift raises an error
def test_a_run_that_a_plugin_has_started_wins(job):
    job.launch(0, [1.0])
    stored = job.id_file.read_text()
    job.launch(1, [2.0], start_own_run)
    assert job.steps_by_run() == [[1], [2]]
    assert job.id_file.read_text() == stored


@pytest.mark.long
def test_a_disabled_launch_does_not_lose_the_run(job):
    job.launch(0, [1.0])
    assert WARNING not in job.launch(1, [2.0], env=job.variables(MODE='disabled'))
    job.launch(2, [3.0])
    assert job.steps_by_run() == [[1, 3]]


def sync_wandb(folder):
    from wandb.cli.cli import cli

    cli(['sync', str(folder)], standalone_mode=False)


@pytest.mark.long
@pytest.mark.parametrize('server', ['wandb'], indirect=True)
def test_offline_wandb_launches_are_synced_to_one_run(server, resumable, tmp_path):
    out = tmp_path / 'out'
    offline = {'WANDB_MODE': 'offline'}
    train(server, resumable, out, faults.in_step(4, faults.explode), env=offline)
    train(server, resumable, out, env=offline).succeeded()
    assert server.runs == {}

    for folder in sorted(out.glob('wandb/offline-run-*')):
        run_ranks(trackers.with_library, 'wandb', sync_wandb, folder, env=server.env).succeeded()
    (run,) = server.runs.values()
    assert run.steps == [1, 2, 3, 4, 5]
    assert run.losses[-1][1] == pytest.approx(logged_steps(out)[-1]['loss'])


def sync_swanlab(folders, run_id):
    swanlab = sys.modules['swanlab']
    for folder in folders:
        swanlab.sync(folder, swanlab.Settings(run={'id': run_id}))


@pytest.mark.long
@pytest.mark.parametrize('server', ['swanlab'], indirect=True)
def test_offline_swanlab_launches_can_be_synced_to_one_run(job):
    offline = {'SWANLAB_MODE': 'offline'}
    job.launch(0, [1.0, 2.0], env=offline)
    assert WARNING not in job.launch(1, [20.0, 30.0], env=offline)
    assert job.server.runs == {}

    run_id = json.loads(job.id_file.read_text())['id']
    folders = sorted(job.folder.glob(f'swanlab/run-*-{run_id}'))
    run_ranks(trackers.with_library, 'swanlab', sync_swanlab, folders, run_id, env=job.server.env).succeeded()
    assert job.server.runs[run_id].losses == [(1, 1.0), (2, 2.0), (3, 30.0)]


@pytest.mark.long
@pytest.mark.parametrize('server', ['swanlab'], indirect=True)
@pytest.mark.parametrize(
    'content', ['{"format_ver', '{"format_version": 1, "id": 7}', '{"format_version": 2, "id": "abc"}']
)
def test_an_unusable_id_file_is_replaced(job, content):
    job.folder.mkdir()
    job.id_file.write_text(content)
    assert 'is damaged or was written by a newer swift-guard' in job.launch(1, [2.0])
    (run_id,) = job.server.runs
    assert json.loads(job.id_file.read_text()) == {'format_version': 1, 'id': run_id, 'project': 'megatron-swift'}


@pytest.mark.long
@pytest.mark.parametrize('server', ['swanlab'], indirect=True)
def test_an_id_file_that_cannot_be_written_does_not_stop_the_job(job):
    job.id_file.mkdir(parents=True)
    assert 'could not store the id of the run' in job.launch(0, [1.0])
    assert job.steps_by_run() == [[1]]


@pytest.mark.long
@pytest.mark.parametrize('server', ['swanlab'], indirect=True)
def test_an_old_swanlab_gets_the_config_and_a_new_run(job):
    old = {**trackers.old_swanlab_env(), 'SWANLAB_API_HOST': f'{job.server.url}/api'}
    job.launch(0, [1.0], env=old)
    (run_id,) = job.server.runs
    job.server.delete(run_id)  # this release could not start another run after a refusal
    assert 'upgrade to swanlab 0.8 or newer' in job.launch(1, [2.0], env=old)
    (run,) = job.server.runs.values()
    assert run.steps == [2]
    assert 'swift_guard' in run.config


def remove_the_parameters():
    """Give the library the `init` of a plugin that knows only the parameters which ms-swift passes."""
    library = sys.modules['swanlab']
    init = library.init

    def narrow_init(logdir, experiment_name, project, config):
        return init(logdir=logdir, experiment_name=experiment_name, project=project, config=config)

    library.init = narrow_init


@pytest.mark.long
@pytest.mark.parametrize('server', ['swanlab'], indirect=True)
def test_an_init_without_the_parameters_starts_a_new_run(job):
    job.launch(0, [1.0])
    assert 'TypeError' in job.launch(1, [2.0], remove_the_parameters)
    assert job.steps_by_run() == [[1], [2]]
