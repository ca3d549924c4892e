"""Start or continue a job's run in an experiment tracker, which is W&B or SwanLab.

The library chooses the run's id at the first launch, and we store it in the run folder. An automatic resume keeps
writing to that folder, and every node sees it, so the last rank finds the id on whichever node it runs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import swift_guard
from swift_guard import settings
from swift_guard.files import read_json, write_json
from swift_guard.log import logger, printable
from swift_guard.run import completion, record
from swift_guard.telemetry.reporting import records
from swift_guard.upstream import Json

FORMAT_VERSION = 1
CONFIG_KEY = 'swift_guard'


class Tracker(NamedTuple):
    name: str  # the library's module, and its value of --report_to
    title: str  # for messages
    resume: str  # the value of `resume` with which `init` continues a run
    run_variables: tuple[str, ...]  # the environment variables with which a user chooses the run


WANDB = Tracker(
    name='wandb',
    title='W&B',
    # 'must' fails at once for a deleted run. With 'allow', the library tries to create that run again until `init`
    # times out, and some releases then keep trying, so that the process cannot exit.
    resume='must',
    run_variables=('WANDB_RUN_ID', 'WANDB_RESUME', 'WANDB_RESUME_FROM', 'WANDB_FORK_FROM', 'WANDB_SWEEP_ID'),
)
SWANLAB = Tracker(
    name='swanlab',
    title='SwanLab',
    resume='allow',  # the server has not seen the run yet if the earlier launches were offline
    run_variables=('SWANLAB_RUN_ID', 'SWANLAB_RESUME', 'SWANLAB_RUN_RESUME'),
)


def config_entry() -> Json:
    """Describe swift-guard for the run's config. No setting can hold a secret, and no other variable is read."""
    return {
        'version': swift_guard.__version__,
        'profile': settings.PROFILE.get(),
        'enabled': sorted(settings.ENABLE.get()),
        'disabled': sorted(settings.DISABLE.get()),
        'patches': record.active_patches(),
        'settings': settings.values(),
    }


class Launch:
    """One launch's use of a tracker. `init` takes the place of the library's function of that name."""

    def __init__(self, tracker: Tracker, library: ModuleType, run_folder: Path, step: int) -> None:
        """`step` is the number of steps that were done before this launch."""
        self.tracker = tracker
        self.library = library
        self.library_init = library.init
        self.run_folder = run_folder
        self.step = step
        self.id_file = run_folder / f'swift_guard_{tracker.name}.json'
        self.first_new_step = 0  # a continued W&B run accepts no step before this one

    def init(self, *args: object, **options: Any) -> object:
        """Continue the stored run, or start a new one. The only errors are those of starting a new run."""
        leave_unchanged = True
        with self._warning_on_error('find out whether a run is open'):
            # A positional argument would come from a caller other than the `setup` that we know.
            leave_unchanged = bool(args) or self._has_open_run()
        if leave_unchanged:
            return self.library_init(*args, **options)

        project = options.get('project')
        stored_id = None
        with self._warning_on_error('read the id of the earlier run'):
            stored_id = self._id_to_continue(options)
        with self._warning_on_error("add swift-guard's settings to the config"):
            options['config'] = {**options['config'], CONFIG_KEY: config_entry()}

        run = None
        if stored_id:
            run = self._try_to_continue(stored_id, options)
        if run is None:
            stored_id = None
            run = self.library_init(**options)

        with self._warning_on_error('store the id of the run, so the next launch may start a new run'):
            self._store_id(run, project, stored_id)
        if stored_id and self.tracker is WANDB:
            with self._warning_on_error('find out which steps the run holds'):
                self._find_first_new_step(run)
        return run

    @contextmanager
    def _warning_on_error(self, task: str) -> Iterator[None]:
        """Turn an error in the block into a warning, because the job works without this patch."""
        try:
            yield
        except Exception as error:
            logger.warning(f'{self.tracker.title}: could not {task}. The job goes on. {_describe(error)}')

    def _has_open_run(self) -> bool:
        """Return whether the user's program or a plugin has already started a run."""
        if self._is_old_swanlab():
            return self.library.get_run() is not None
        return getattr(self.library, 'run', None) is not None

    def _is_old_swanlab(self) -> bool:
        """Return whether this is a SwanLab before 0.8, in which `swanlab.run` is a submodule and not the open run."""
        return isinstance(getattr(self.library, 'run', None), ModuleType)

    def _id_to_continue(self, options: Json) -> str | None:
        """Return the id of the run that this launch should continue, or None to leave the choice to the library."""
        if not (self.run_folder / f'{completion.FOLDER_PREFIX}{self.step}').is_dir():
            # The job starts from its beginning. Without a checkpoint, nothing has checked that an earlier launch in
            # this folder was the same job, and its values would hide those of this launch.
            self.id_file.unlink(missing_ok=True)
            return None

        title = self.tracker.title
        chosen_by = [name for name in self.tracker.run_variables if os.environ.get(name)]
        chosen_by += [f'the argument `{name}`' for name in ('id', 'resume') if name in options]
        if chosen_by:
            logger.info(f'{title}: {chosen_by[0]} is set, so swift-guard does not choose the run.')
            return None

        if self._is_old_swanlab():
            # If the server refuses the id, these releases cannot call `init` again, so the job would stop.
            logger.warning(
                f'{title}: swift-guard does not continue a run with swanlab {self.library.__version__}, so a new run '
                'starts. To get one run per job, upgrade to swanlab 0.8 or newer.'
            )
            return None

        stored = read_json(self.id_file)
        if stored is None:
            logger.info(f'{title}: no earlier launch has stored the id of its run, so a new run starts.')
            return None
        if stored.get('format_version') != FORMAT_VERSION or not _is_id(stored.get('id')):
            logger.warning(
                f'{title}: {self.id_file} is damaged or was written by a newer swift-guard, so a new run starts. '
                f'To continue the earlier run, set {self.tracker.run_variables[0]} to its id, and '
                f'{self.tracker.run_variables[1]}=allow.'
            )
            return None
        if stored.get('project') != options.get('project'):
            logger.info(
                f'{title}: the project has changed from {stored.get("project")!r} to {options.get("project")!r}, '
                'so a new run starts.'
            )
            return None
        return stored['id']

    def _try_to_continue(self, run_id: str, options: Json) -> object:
        """Return the continued run, or None if the library or the server refuses, as for a run that was deleted."""
        try:
            return self.library_init(**options, id=run_id, resume=self.tracker.resume)
        except Exception as error:
            logger.warning(
                f'{self.tracker.title}: could not continue the run {run_id}, so a new run starts. {_describe(error)}'
            )
            return None

    def _store_id(self, run: object, project: object, requested_id: str | None) -> None:
        """Store the run's id for the next launch, and log which run this is."""
        # A disabled run has a made-up id, which must not replace that of a real run.
        if self.tracker is SWANLAB and getattr(run, 'mode', None) == 'disabled':
            return
        if self.tracker is WANDB and getattr(run, 'disabled', False):
            return

        run_id = getattr(run, 'id', None)  # an old SwanLab has none, or has one only when it is online
        if requested_id and run_id == requested_id:
            logger.info(f'{self.tracker.title}: continuing the run {run_id} after step {self.step}.')
        elif _is_id(run_id):
            content = {'format_version': FORMAT_VERSION, 'id': run_id, 'project': project}
            write_json(self.id_file, content, durable=True)

    def _find_first_new_step(self, run: Any) -> None:
        """Find the first step that W&B accepts. SwanLab drops repeated steps by itself, for each metric."""
        if run.offline:
            # No server can tell us. `wandb sync` would move repeated steps to later step numbers.
            last_logged_step = max((logged.step for logged in records.logged_steps(self.run_folder)), default=-1)
        else:
            # `run.step` cannot tell us, because newer releases leave it at 0 until something is logged.
            last_logged_step = int(run.summary.get('_step', -1))
        self.first_new_step = last_logged_step + 1
        if last_logged_step > self.step:
            logger.info(
                f'W&B: the run already reaches step {last_logged_step}. It keeps those values, and gets new ones after '
                f'that step. To start a new run at the next launch instead, delete {self.id_file}.'
            )


def _is_id(value: object) -> bool:
    return isinstance(value, str) and value != '' and value.isprintable()


def _describe(error: Exception) -> str:
    return printable(f'The error was {type(error).__name__}: {error}')
