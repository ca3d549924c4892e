"""Keep a checked job away from its cluster, its output folder and its weights."""

import contextlib
import dataclasses
import gc
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.forks import Failure, variables
from swift_guard.preflight.job import Job, as_flags, read
from swift_guard.upstream import Arguments, Template, Tokenizer, swift

_CLUSTER = ('MASTER_ADDR', 'MASTER_PORT', 'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE', 'NODE_RANK')
_OWN = {
    settings.DEVICE.name: 'cpu',
    settings.MODE.name: 'train',
    'OMP_NUM_THREADS': '1',
    'TOKENIZERS_PARALLELISM': 'false',
    'GLOO_SOCKET_IFNAME': 'lo0' if sys.platform == 'darwin' else 'lo',
}
_MODES = {'dpo': 'rlhf', 'rm': 'rlhf', 'kto': 'kto'}
_TOO_NEW = 'Transformers does not recognize this architecture'
WEIGHT_FLAGS = ('mcore_model', 'mcore_adapter', 'adapters', 'mcore_ref_model', 'mcore_ref_adapter', 'ref_adapters')
PLUGINS = ('external_plugins', 'custom_register_path', 'custom_dataset_info')


def ties_to_a_run(variable: str) -> bool:
    return variable in (*_CLUSTER, settings.RESUME.name, 'RAY_SWIFT_ARGS') or variable.startswith('TORCHELASTIC_')


@contextlib.contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Upstream's log handlers and native code write to the descriptors themselves."""
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        with log.open('a') as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
            for number in saved:
                os.dup2(file.fileno(), number)
            yield
    finally:
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)


@dataclasses.dataclass
class Sandbox:
    folder: Path
    environment: dict[str, str]  # the job's own
    model: Any = None  # upstream's arguments that describe it, and its data
    processor: Tokenizer = None

    @property
    def log(self) -> Path:
        return self.folder / 'log'

    @property
    def caches(self) -> dict[str, str]:
        return dict.fromkeys(('MODELSCOPE_CACHE', 'HF_DATASETS_CACHE'), str(self.folder / 'cache'))

    def keep_log(self) -> Path:
        descriptor, path = tempfile.mkstemp(prefix='swift-guard-', suffix='.log')
        os.close(descriptor)
        return Path(shutil.copyfile(self.log, path))

    def layer_count(self) -> int:
        from swift.utils import HfConfigFactory

        return getattr(HfConfigFactory.get_text_config(self.processor.model_info.config), 'num_hidden_layers', 1)

    def template(self, job: Job) -> Template:
        template = self.model.get_template(self.processor)
        template.set_mode(_MODES.get(job['rlhf_type'], 'train'))
        return template

    def detach(self) -> None:
        for name in filter(ties_to_a_run, list(os.environ)):
            del os.environ[name]
        os.environ.update(_OWN)

    @contextlib.contextmanager
    def own_variables(self) -> Iterator[None]:
        """The job's. What is set in the block joins them."""
        with variables(self.environment):
            yield
            added = {name: value for name, value in os.environ.items() if name not in self.environment}
        self.environment.update(added)
        os.environ.update(added)
        sys.path[:0] = filter(None, added.get('PYTHONPATH', '').split(os.pathsep))
        self.detach()

    def open_model(self, job: Job) -> Job:
        """Reads the plugins, the config and the tokenizer once, for every fork. The job returned names the results."""

        from swift_guard.preflight.data import arguments_class, load_processor

        names = {field.name for field in dataclasses.fields(swift.arguments.BaseArguments)} - {'adapters'}
        flags = {name: value for name, value in job.flags.items() if name in names}
        if not job['model']:
            raise SwiftGuardError('Pass --model too: a folder or hub id with the config and the tokenizer.')
        if os.path.isabs(job['model']) and not os.path.isdir(job['model']):
            raise SwiftGuardError(f'--model {job["model"]} is not a folder here. Copy its config and tokenizer to it.')
        if job['rlhf_type'] == 'rm':
            flags.update(task_type='seq_cls', num_labels=1)
        try:
            args = arguments_class()(**flags)
            self.model, loaded = args, load_processor(args)
        except Exception as error:
            reason = Failure.of(error).message
            if isinstance(error, ImportError) or _TOO_NEW in reason:
                raise NotChecked(f'The libraries here cannot open this model. {reason}') from None
            raise SwiftGuardError(f'Cannot open --model {job["model"]}: {reason}') from None
        self.processor = loaded[1]
        job.pipeline.args_class.get_model_processor = lambda *_, **__: loaded
        gc.freeze()  # upstream collects garbage often, which would copy these pages into every fork
        gc.enable()
        return job.changed(
            **dict.fromkeys((*PLUGINS, 'tensorboard_dir', 'hub_token', 'callbacks')),
            model=args.model_dir,
            model_type=args.model_type,
            template=args.template,
            torch_dtype=job['torch_dtype'] or _cluster_dtype(job, args),
            output_dir=str(self.folder / 'output'),
            add_version=False,
            check_model=False,
            report_to=['tensorboard'],
        )


def _cluster_dtype(job: Job, args: Arguments) -> str:
    """Upstream falls back to fp32 where it sees no accelerator."""
    if job['fp16'] or job['bf16']:
        return 'float16' if job['fp16'] else 'bfloat16'
    return str(args.model_info.torch_dtype).removeprefix('torch.')


@contextlib.contextmanager
def entered(words: list[str]) -> Iterator[tuple[Job, Sandbox]]:
    """`words` is the job's command, with any leading NAME=VALUE. This process is of no other use afterwards."""
    words = list(words)
    while words and re.match(r'[A-Za-z_]\w*=', words[0]):
        name, _, value = words.pop(0).partition('=')
        os.environ[name] = value
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the forks and the folder go too
    with tempfile.TemporaryDirectory(prefix='swift-guard-') as folder:
        sandbox = Sandbox(Path(folder), dict(os.environ))
        with _output_to(sandbox.log):
            sandbox.detach()
            gc.disable()  # collecting while the stack is imported takes seconds, and finds nothing
            job = read(words, sandbox.own_variables)
            yield job, sandbox


def switch_off(*patches: str) -> None:
    os.environ[settings.DISABLE.name] = ','.join({*settings.DISABLE.get(), *patches})


def for_the_portable_backend(job: Job) -> tuple[Job, str]:
    """The job without the flags that need native kernels, and those flags."""
    from swift_guard.portable.support import unsupported_flags

    left_out = unsupported_flags(job.flags)
    if 'muon' in job['optimizer']:
        left_out.update({name: value for name, value in job.flags.items() if name == 'optimizer' or 'muon' in name})
    if job['vit_attn_impl'] not in (None, 'sdpa', 'eager'):
        left_out['vit_attn_impl'] = job['vit_attn_impl']
    return job.changed(**dict.fromkeys(left_out)), as_flags(left_out)
