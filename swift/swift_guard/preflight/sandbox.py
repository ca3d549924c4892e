"""Keep a job that is being checked away from its cluster, its output folder and its weights.

Inside the sandbox, this process uses the CPU, cannot join the real run, and writes to a temporary folder. The job's own
environment is saved, for the code that needs it. Start reading at `entered`.
"""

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
from typing import Any, NamedTuple

from swift_guard import SwiftGuardError, settings
from swift_guard.files import read_json
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job, format_flags, parse_command
from swift_guard.preflight.processes import Failure, replaced_environment
from swift_guard.upstream import Arguments, Template, Tokenizer, swift

# The flags that name saved weights, and the flags that name the user's own code or dataset registrations.
WEIGHT_FLAGS = ('mcore_model', 'mcore_adapter', 'adapters', 'mcore_ref_model', 'mcore_ref_adapter', 'ref_adapters')
PLUGIN_FLAGS = ('external_plugins', 'custom_register_path', 'custom_dataset_info')

# With these variables, a process would join or resume a real run.
_LAUNCH_VARIABLES = (
    'MASTER_ADDR',
    'MASTER_PORT',
    'RANK',
    'LOCAL_RANK',
    'WORLD_SIZE',
    'LOCAL_WORLD_SIZE',
    'NODE_RANK',
    'RAY_SWIFT_ARGS',
    settings.RESUME.name,
)
_SANDBOX_VARIABLES = {
    settings.DEVICE.name: 'cpu',
    settings.MODE.name: 'train',  # in any other mode, swift-guard refuses to train
    'OMP_NUM_THREADS': '1',
    'TOKENIZERS_PARALLELISM': 'false',
    'GLOO_SOCKET_IFNAME': 'lo0' if sys.platform == 'darwin' else 'lo',
}

# The template's mode for each --rlhf_type. SFT and pre-training use the mode `train`.
_TEMPLATE_MODES = {'dpo': 'rlhf', 'rm': 'rlhf', 'kto': 'kto'}
# Part of the error that transformers raises for a model that is newer than itself.
_UNKNOWN_ARCHITECTURE_ERROR = 'Transformers does not recognize this architecture'


@contextlib.contextmanager
def entered(words: list[str], *, accept_gkd: bool = False) -> Iterator[tuple[Job, 'Sandbox']]:
    """Put this process in a sandbox, and yield the parsed job and the sandbox.

    `words` is the job's command, which may start with NAME=VALUE assignments. The changes to this process are not all
    undone after the block, so the process should only print its report and exit. `accept_gkd` is passed on to
    `parse_command`.
    """
    words = list(words)
    while words and re.match(r'[A-Za-z_]\w*=', words[0]):
        name, _, value = words.pop(0).partition('=')
        os.environ[name] = value

    # SystemExit runs the cleanup code, which stops the child processes and removes the temporary folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix='swift-guard-') as folder:
        sandbox = Sandbox(Path(folder), dict(os.environ))
        with _output_redirected_to(sandbox.log):
            _detach_from_cluster()
            # Garbage collection takes seconds while the stack is imported, and frees nothing. `open_model` resumes it.
            gc.disable()
            job = parse_command(words, sandbox.job_environment, accept_gkd=accept_gkd)
            yield job, sandbox


@dataclasses.dataclass
class Sandbox:
    """The temporary folder of a check, the job's own environment, and the model that was opened last."""

    folder: Path
    environment: dict[str, str]  # the job's own variables
    # `open_model` sets these two.
    model_args: Any = None  # the arguments of ms-swift that describe the model and the data
    processor: Tokenizer = None

    @property
    def log(self) -> Path:
        """The file that gets the output of this process and of its children."""
        return self.folder / 'log'

    @property
    def cache_variables(self) -> dict[str, str]:
        """The environment variables that move the dataset caches into the sandbox."""
        cache = str(self.folder / 'cache')
        return {'MODELSCOPE_CACHE': cache, 'HF_DATASETS_CACHE': cache}

    def save_log(self) -> Path:
        """Copy the log to a file that outlives the sandbox, and return that file's path."""
        descriptor, path = tempfile.mkstemp(prefix='swift-guard-', suffix='.log')
        os.close(descriptor)
        return Path(shutil.copyfile(self.log, path))

    def layer_count(self) -> int:
        """Return the number of layers of the language model."""
        from swift.utils import HfConfigFactory

        text_config = HfConfigFactory.get_text_config(self.processor.model_info.config)
        return getattr(text_config, 'num_hidden_layers', 1)

    def template(self, job: Job) -> Template:
        """Return a new template that encodes rows for the job's training method."""
        template = self.model_args.get_template(self.processor)
        template.set_mode(_TEMPLATE_MODES.get(job['rlhf_type'], 'train'))
        return template

    @contextlib.contextmanager
    def job_environment(self) -> Iterator[None]:
        """Run the block with the job's own environment variables in place of the sandbox's variables.

        Variables that the block adds, such as those of a config file, become part of the job's environment.
        """
        with replaced_environment(self.environment):
            yield
            added = {name: value for name, value in os.environ.items() if name not in self.environment}
        self.environment.update(added)
        os.environ.update(added)
        # Python reads PYTHONPATH only when it starts.
        sys.path[:0] = [folder for folder in added.get('PYTHONPATH', '').split(os.pathsep) if folder]
        _detach_from_cluster()

    def open_model(self, job: Job) -> Job:
        """Load the job's plugins, config and tokenizer in this process, so that no fork needs to load them again.

        Return a copy of the job that uses what was loaded, and that writes only into the sandbox.
        """
        from swift_guard.preflight.data import arguments_class, load_processor

        base_flags = {field.name for field in dataclasses.fields(swift.arguments.BaseArguments)} - {'adapters'}
        flags = {name: value for name, value in job.flags.items() if name in base_flags}
        _require_model_flag(job)
        if job['rlhf_type'] == 'rm':  # a reward model is a classifier with one output
            flags.update(task_type='seq_cls', num_labels=1)

        try:
            args = arguments_class()(**flags)
            model, processor = load_processor(args)
        except Exception as error:
            reason = Failure.from_error(error).message
            if isinstance(error, ImportError) or _UNKNOWN_ARCHITECTURE_ERROR in reason:
                raise NotChecked(f'The libraries on this machine cannot open this model. {reason}') from None
            raise SwiftGuardError(f'Cannot open --model {job["model"]}: {reason}') from None
        self.model_args = args
        self.processor = processor
        job.pipeline_class.args_class.get_model_processor = lambda *_, **__: (model, processor)

        # ms-swift collects garbage often. In a fork, that would touch and so copy the pages of all these objects.
        gc.freeze()
        gc.enable()

        return job.without(*PLUGIN_FLAGS, 'tensorboard_dir', 'hub_token', 'callbacks').changed(
            model=args.model_dir,
            model_type=args.model_type,
            template=args.template,
            torch_dtype=job['torch_dtype'] or _dtype_on_the_cluster(job, args),
            output_dir=str(self.folder / 'output'),
            add_version=False,
            check_model=False,
            report_to=['tensorboard'],
        )


def _require_model_flag(job: Job) -> None:
    """Raise if --model is missing, or is an absolute path that is not a folder on this machine."""
    model = job['model']
    if not model:
        raise SwiftGuardError('--model is missing. Set it to a folder or hub id that has the config and the tokenizer.')
    if os.path.isabs(model) and not os.path.isdir(model):
        raise SwiftGuardError(
            f"--model {model} is not a folder on this machine. Copy the model's config and tokenizer to that path."
        )


def _dtype_on_the_cluster(job: Job, args: Arguments) -> str:
    """Return the dtype that the job gets on an accelerator. On a CPU, ms-swift would fall back to fp32."""
    if job['fp16']:
        return 'float16'
    if job['bf16']:
        return 'bfloat16'
    dtype = str(args.model_info.torch_dtype).removeprefix('torch.')
    # ms-swift does not look into nested configs, and Qwen3.5 states its dtype only in `text_config`.
    config = read_json(Path(args.model_dir, 'config.json')) or {}
    if dtype == 'float32' and not config.get('dtype') and not config.get('torch_dtype'):
        return 'bfloat16'
    return dtype


def is_launch_variable(name: str) -> bool:
    """Return whether this environment variable connects a process to a distributed job, as MASTER_ADDR does."""
    return name in _LAUNCH_VARIABLES or name.startswith('TORCHELASTIC_')


def _detach_from_cluster() -> None:
    """Remove the launch variables from this process, and set the sandbox's variables."""
    for name in list(os.environ):
        if is_launch_variable(name):
            del os.environ[name]
    os.environ.update(_SANDBOX_VARIABLES)


@contextlib.contextmanager
def _output_redirected_to(log: Path) -> Iterator[None]:
    """Send stdout and stderr to `log`.

    The file descriptors are redirected too, because ms-swift's log handlers and native code write to them directly.
    """
    saved_descriptors = {number: os.dup(number) for number in (1, 2)}
    try:
        with log.open('a') as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
            for number in saved_descriptors:
                os.dup2(file.fileno(), number)
            yield
    finally:
        for number, saved in saved_descriptors.items():
            os.dup2(saved, number)
            os.close(saved)


def disable_patches(*names: str) -> None:
    """Turn these patches off in this process, in addition to those that the user has turned off."""
    os.environ[settings.DISABLE.name] = ','.join({*settings.DISABLE.get(), *names})


class PortableJob(NamedTuple):
    job: Job
    removed_flags: str  # written as on a command line, or empty


def for_portable_backend(job: Job) -> PortableJob:
    """Remove the flags that need native kernels, so that the job can run on a CPU."""
    from swift_guard.portable.support import unsupported_flags

    removed = unsupported_flags(job.flags)
    if 'muon' in job['optimizer']:
        for name, value in job.flags.items():
            if name == 'optimizer' or 'muon' in name:
                removed[name] = value
    if job['vit_attn_impl'] not in (None, 'sdpa', 'eager'):
        removed['vit_attn_impl'] = job['vit_attn_impl']
    return PortableJob(job.without(*removed), format_flags(removed))
