"""The real wandb and swanlab libraries, with mock servers on loopback that keep what the libraries send.

The servers implement only the requests that the libraries need in order to start, continue and finish a run. Their
answers follow what the libraries read, and were not compared with the real services.

The libraries come from requirements/fixtures.txt. To try other releases, install them with `pip install --target
FOLDER wandb==... swanlab==...`, and set TRACKER_LIBRARIES=FOLDER.
"""

import contextlib
import gzip
import json
import os
import re
import sys
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import ModuleType, SimpleNamespace

from tests.harness import ROOT, release_folder

LOSS = 'train/loss'
_USER = 'tester'
_FIXTURES_HEADING = '# Experiment trackers'


@dataclass
class StoredRun:
    """What a server knows about one run."""

    project: str
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)  # each is a dictionary of metrics, with the step in `_step`

    @property
    def losses(self):
        """(step, loss) in the order of arrival. A step that was sent twice appears twice."""
        return [(row['_step'], row[LOSS]) for row in self.rows if LOSS in row]

    @property
    def steps(self):
        return [step for step, _ in self.losses]


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get('Content-Length', 0)))
        if self.headers.get('Content-Encoding') == 'gzip':
            body = gzip.decompress(body)
        request = {}
        with contextlib.suppress(ValueError):  # an uploaded file need not be JSON
            request = json.loads(body)
        status, content = self.server.answer(self.command, self.path.partition('?')[0], request)
        payload = json.dumps(content).encode()
        self.send_response(status)
        self.send_header('Content-Type', 'application/json')
        self.send_header('Content-Length', str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    """A server that runs within a `with` block. `runs` holds its runs by id, oldest first."""

    def __init__(self, home):
        super().__init__(('127.0.0.1', 0), _Handler)
        self.url = f'http://127.0.0.1:{self.server_port}'
        self.home = home
        self.runs = {}
        self.deleted_ids = set()
        self.refusals = 0  # how often a library has tried to create a deleted run again

    def __enter__(self):
        self.home.mkdir()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def delete(self, run_id):
        """Delete a run. The server then refuses its id."""
        del self.runs[run_id]
        self.deleted_ids.add(run_id)

    @property
    def env(self):
        """The variables that send both libraries here, with error reporting off and without the user's own login."""
        return {
            'HOME': self.home,
            'WANDB_DIR': self.home,  # a folder named wandb in the repository would hide the library
            'WANDB_BASE_URL': self.url,
            'WANDB_API_KEY': 'k' * 40,
            'WANDB_ERROR_REPORTING': 'false',
            'WANDB_MODE': 'online',
            'WANDB_CONSOLE': 'off',
            'WANDB_DISABLE_GIT': 'true',
            'WANDB_X_DISABLE_META': 'true',
            'WANDB_X_DISABLE_STATS': 'true',
            'WANDB_X_DISABLE_MACHINE_INFO': 'true',
            'WANDB_X_SAVE_REQUIREMENTS': 'false',
            'WANDB_INIT_TIMEOUT': 15,
            'SWANLAB_API_HOST': self.url,
            'SWANLAB_WEB_HOST': self.url,
            'SWANLAB_API_KEY': 'k' * 21,
            'SWANLAB_PROBE_HARDWARE': 'false',
            'SWANLAB_PROBE_MONITOR': 'false',
            'SWANLAB_PROBE_REQUIREMENTS': 'false',
            'SWANLAB_PROBE_GIT': 'false',
            'NO_PROXY': '127.0.0.1',
            'no_proxy': '127.0.0.1',
        }


class WandbServer(_Server):
    name = 'wandb'

    def answer(self, method, path, request):
        if path == '/graphql':
            return self._answer_query(request['query'], request.get('variables') or {})
        if path.endswith('/file_stream'):
            history = request.get('files', {}).get('wandb-history.jsonl')
            if history:
                # The library says at which line of the history its rows belong.
                rows = [json.loads(line) for line in history['content']]
                start = history['offset']
                self.runs[path.split('/')[-2]].rows[start : start + len(rows)] = rows
        return 200, {}

    def _answer_query(self, query, variables):
        if 'upsertBucket' in query:
            return self._create_or_update(variables)
        data = {}
        if 'RunResumeStatus' in query:
            data = {'model': {'id': '1', 'name': variables['project'], 'bucket': self._status(variables['name'])}}
        elif 'createRunFiles' in query:
            files = [{'name': name, 'uploadUrl': f'{self.url}/upload'} for name in variables['files']]
            data = {'createRunFiles': {'runID': '1', 'uploadHeaders': [], 'files': files}}
        elif 'ServerFeaturesQuery' in query:
            data = {'serverInfo': {'features': []}}
        elif 'viewer' in query:
            data = {'viewer': {'id': '1', 'entity': _USER, 'username': _USER, 'flags': '{}', 'teams': {'edges': []}}}
        return 200, {'data': data}

    def _create_or_update(self, variables):
        run_id = variables.get('name') or variables['id']
        if run_id in self.deleted_ids:
            self.refusals += 1
            message = f'run {run_id} was previously created and deleted; try a new run id'
            return 409, {'errors': [{'message': message}]}
        run = self.runs.setdefault(run_id, StoredRun(variables.get('project')))
        if variables.get('config'):
            run.config = {key: entry['value'] for key, entry in json.loads(variables['config']).items()}
        project = {'id': '1', 'name': run.project, 'entity': {'id': '1', 'name': _USER}}
        bucket = {'id': run_id, 'name': run_id, 'displayName': run_id, 'project': project}
        return 200, {'data': {'upsertBucket': {'bucket': {**bucket, 'historyLineCount': len(run.rows)}}}}

    def _status(self, run_id):
        run = self.runs.get(run_id)
        if run is None:
            return None
        last_rows = [json.dumps(row) for row in run.rows[-1:]]
        return {
            'id': run_id,
            'name': run_id,
            'config': json.dumps({key: {'value': value} for key, value in run.config.items()}),
            'wandbConfig': '{"t": 1}',
            'summaryMetrics': ''.join(last_rows) or '{}',
            'historyTail': json.dumps(last_rows),
            'historyLineCount': len(run.rows),
            'eventsTail': '[]',
            'eventsLineCount': 0,
            'logLineCount': 0,
        }


class SwanlabServer(_Server):
    name = 'swanlab'

    def answer(self, method, path, request):
        words = path.removeprefix('/api').strip('/').split('/')
        match words:
            case ['login', 'api_key']:
                return 200, {'sid': '1', 'expiredAt': '2999-01-01T00:00:00.000Z', 'userInfo': {'username': _USER}}
            case ['project']:  # older releases
                return 201, {'username': _USER, 'name': request['name']}
            case ['project', user, project]:
                facts = {'cuid': project, 'name': project, 'path': f'/{user}/{project}', 'version': 1}
                return 200, {**facts, 'group': {'username': user}, '_count': {'experiments': len(self.runs)}}
            case ['project', _, project, 'experiment']:
                return self._create_or_continue(project, request)
            case ['project', _, _, 'runs', run_id, 'profile'] if 'config' in request:
                self.runs[run_id].config = {key: entry['value'] for key, entry in request['config'].items()}
            case ['house', 'metrics'] if request['type'] == 'scalar':
                rows = [{'_step': each['index'], each['key']: each['data']} for each in request['metrics']]
                self.runs[request['experimentId']].rows += rows
            case ['house', 'metrics', 'summaries', _, run_id]:
                return 200, {'scalar': [{'key': key, 'step': step} for key, step in self._last_steps(run_id).items()]}
        return 200, {}

    def _last_steps(self, run_id):
        last_steps = {}
        for row in self.runs[run_id].rows:
            last_steps.update(dict.fromkeys(row.keys() - {'_step'}, row['_step']))
        return last_steps

    def _create_or_continue(self, project, request):
        run_id = request.get('cuid') or uuid.uuid4().hex[:21]
        if run_id in self.deleted_ids:
            self.refusals += 1
            return 404, {'code': 'Disabled_Resource', 'message': 'The experiment was deleted.'}
        status = 200 if run_id in self.runs else 201
        self.runs.setdefault(run_id, StoredRun(project))
        facts = {'cuid': run_id, 'slug': run_id, 'name': request['name'], 'createdAt': '2026-01-01T00:00:00Z'}
        return status, {**facts, 'flagId': '1', 'profile': {}}


SERVERS = {server.name: server for server in (WandbServer, SwanlabServer)}


def _library_folders():
    if os.environ.get('TRACKER_LIBRARIES'):
        return os.environ['TRACKER_LIBRARIES'].split(os.pathsep)
    section = (ROOT / 'requirements/fixtures.txt').read_text().partition(_FIXTURES_HEADING)[2].partition('\n\n')[0]
    return [str(release_folder(requirement)) for requirement in re.findall(r'^[\w-]+==\S+', section, re.MULTILINE)]


def old_swanlab_env():
    """Return the variable that makes a rank import SwanLab 0.7, from before the library was rewritten."""
    folders = [str(release_folder('swanlab==0.7.6')), *_library_folders()]
    return {'TRACKER_LIBRARIES': os.pathsep.join(folders)}


def with_library(name, function, *args):
    """In a rank, make the library importable, call the function, and finish the run.

    A real job finishes its run in an `atexit` handler, also after an exception. A forked rank runs no such handler.
    """
    sys.path += _library_folders()
    library = import_module(name)
    # Older releases of SwanLab would ask PyPI for their newest version.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith('swanlab.'):
            for check in vars(module).keys() & {'get_package_latest_version', 'get_swanlab_latest_version'}:
                setattr(module, check, lambda: None)
    try:
        return function(*args)
    finally:
        open_run = library.get_run() if isinstance(library.run, ModuleType) else library.run
        if open_run:
            library.finish()
        if name == 'wandb':
            library.teardown()


def log_steps(name, output_dir, start, losses, flags, *setups):
    """Create ms-swift's callback as a trainer does after `start` steps, and log these losses for the next steps."""
    from swift.megatron.callbacks import megatron_callbacks_map

    for setup in setups:
        setup()
    defaults = {f'{name}_project': 'megatron-swift', f'{name}_exp_name': 'job', 'output_dir': str(output_dir)}
    trainer = SimpleNamespace(args=SimpleNamespace(**{**defaults, **flags}), state=SimpleNamespace(iteration=start))
    callback = megatron_callbacks_map[name](trainer)
    for loss in losses:
        trainer.state.iteration += 1
        callback.on_log({'loss': loss})
