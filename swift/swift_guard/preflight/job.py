"""Parse a user's `megatron` command into a `Job`, in the way that ms-swift would parse it."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json
from swift_guard.flags import usage
from swift_guard.patching import swapped
from swift_guard.preflight import changes
from swift_guard.preflight.checks import NotChecked
from swift_guard.settings import did_you_mean
from swift_guard.upstream import ROLLOUT_METHODS, Json, swift

MAX_RANKS = 4096
MAX_CONFIG_BYTES = 1 << 20  # 1 MiB

# Short names for the flags of a parallel layout.
TP = 'tensor_model_parallel_size'
PP = 'pipeline_model_parallel_size'
CP = 'context_parallel_size'
EP = 'expert_model_parallel_size'
ETP = 'expert_tensor_parallel_size'
VPP = 'virtual_pipeline_model_parallel_size'
FIRST = 'decoder_first_pipeline_num_layers'
LAST = 'decoder_last_pipeline_num_layers'
PARALLEL_SIZES = {'TP': TP, 'PP': PP, 'CP': CP, 'EP': EP, 'ETP': ETP, 'VPP': VPP}

# The flags that have a meaning only for a job with several ranks.
_MULTI_RANK_FLAGS = (
    *PARALLEL_SIZES.values(),
    FIRST,
    LAST,
    'pipeline_model_parallel_layout',
    'tp_comm_overlap',
    'cp_comm_type',
    'account_for_embedding_in_pipeline_split',
    'account_for_loss_in_pipeline_split',
    'moe_enable_deepep',
    'microbatch_group_size_per_vp_stage',
    'overlap_param_gather_with_optimizer_step',
    'moe_token_dispatcher_type',
)

# For each training command, the module in `swift.megatron.pipelines.train` and the class that run it.
_PIPELINES = {'sft': ('sft', 'MegatronSft'), 'pt': ('pretrain', 'MegatronPretrain'), 'rlhf': ('rlhf', 'MegatronRLHF')}

# Returns a context in which this process has the job's own environment variables.
JobEnvironment = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Job:
    """A training command with its flags and its number of ranks. `job[name]` is the value of a flag."""

    command: str  # sft, pt or rlhf
    flags: Json  # only the flags that were given
    nodes: int = 1
    ranks_per_node: int = 1
    samples_per_epoch: int | None = None  # None if the data was not read

    def __getitem__(self, name: str) -> Any:
        """Return the value that was given for a flag, or else the default of ms-swift."""
        if name in self.flags:
            return self.flags[name]
        field = self.flag_fields[name]
        if field.default_factory is dataclasses.MISSING:
            return field.default
        return field.default_factory()

    @property
    def pipeline_class(self) -> Any:
        """The class of ms-swift that runs this command. The first use imports the Megatron stack."""
        return _pipeline_class(self.command)

    @property
    def flag_fields(self) -> Json:
        """The dataclass field of every flag that this command accepts, by the flag's name."""
        return self.pipeline_class.args_class.__dataclass_fields__

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def data_parallel_size(self) -> int:
        """The number of data-parallel replicas. It is at least 1, even if the layout is invalid."""
        ranks_per_replica = max(1, self[TP] * self[PP] * self[CP])
        return max(1, self.world_size // ranks_per_replica)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that one replica runs in a step."""
        return self['global_batch_size'] // (self['micro_batch_size'] * self.data_parallel_size)

    def changed(self, **new_values: object) -> 'Job':
        """Return a copy with these flags changed. The value None removes a flag."""
        merged = {**self.flags, **new_values}
        flags = {name: value for name, value in merged.items() if value is not None}
        return dataclasses.replace(self, flags=flags)

    def without(self, *names: str) -> 'Job':
        """Return a copy without these flags."""
        return self.changed(**dict.fromkeys(names))

    def on_one_rank(self) -> 'Job':
        """Return a copy that runs on a single rank, without any parallelism."""
        return dataclasses.replace(self.without(*_MULTI_RANK_FLAGS), nodes=1, ranks_per_node=1)

    def rank_variables(self, rank: int) -> dict[str, str]:
        """Return the environment variables that tell one rank its place in the job."""
        node, local_rank = divmod(rank, self.ranks_per_node)
        return {
            'RANK': str(rank),
            'LOCAL_RANK': str(local_rank),
            'NODE_RANK': str(node),
            'GROUP_RANK': str(node),
            'NNODES': str(self.nodes),
            'WORLD_SIZE': str(self.world_size),
            'LOCAL_WORLD_SIZE': str(self.ranks_per_node),
        }

    def layout(self) -> str:
        """Describe the parallel layout, as in `TP 2, PP 4, DP 8`."""
        parts = []
        for short_name, flag in PARALLEL_SIZES.items():
            size = self[flag] or 1
            if size > 1:
                parts.append(f'{short_name} {size}')
        parts.append(f'DP {self.data_parallel_size}')
        return ', '.join(parts)


def format_flags(flags: Json) -> str:
    """Write flags as on a command line. Flags whose value is None come last, after the word `without`."""
    words = [f'--{name} {_format_value(value)}' for name, value in flags.items() if value is not None]
    removed = [f'--{name}' for name, value in flags.items() if value is None]
    if removed:
        words += ['without', *removed]
    return ' '.join(words)


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ' '.join(_format_value(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def parse_command(words: list[str], job_environment: JobEnvironment, *, accept_gkd: bool = False) -> Job:
    """Parse `megatron COMMAND [CONFIG.yaml] [--flag value ...]`.

    The config file is read inside `job_environment`, because its ENV block sets environment variables. With
    `accept_gkd`, a GKD job is parsed too, if its student and its teacher are folders on this machine.
    """
    if len(words) < 2 or Path(words[0]).name != 'megatron':
        raise SwiftGuardError(
            "The job's command is missing. Give it in full, for example: megatron sft --model MODEL --dataset FILE ..."
        )
    command = words[1]
    if command not in _PIPELINES:
        raise SwiftGuardError(
            f'`megatron {command[:40]}` is not a training command.{did_you_mean(command[:40], _PIPELINES)} '
            'Use sft, pt or rlhf.'
        )
    changes.require_compatible(changes.CHECKING)

    flag_words = _expand_config_file(words[2:], job_environment)
    unsupported_kind = _unsupported_job_kind(flag_words)
    if unsupported_kind == 'GKD' and accept_gkd and command == 'rlhf' and _has_local_models(flag_words):
        unsupported_kind = None
    if unsupported_kind:
        raise needs_other_processes(unsupported_kind)
    mistakes = usage.describe_unknown_flags(flag_words, usage.known_flags(command))
    if mistakes:
        raise SwiftGuardError(' '.join(mistakes))

    nodes = _read_count('NNODES')
    ranks_per_node = _read_count('NPROC_PER_NODE')
    if nodes * ranks_per_node > MAX_RANKS:
        raise SwiftGuardError(
            f'NNODES x NPROC_PER_NODE is {nodes * ranks_per_node}. At most {MAX_RANKS} ranks can be checked. '
            'Check the job with fewer nodes.'
        )
    return Job(command, _parse_given_flags(command, flag_words), nodes, ranks_per_node)


def needs_other_processes(job_kind: str) -> NotChecked:
    """Return the error for a Ray, GRPO or GKD job of which nothing can be checked."""
    return NotChecked(
        f'{job_kind} jobs need a rollout engine or other processes beside their ranks, '
        'and this check cannot start those.'
    )


def _pipeline_class(command: str) -> Any:
    module_name, class_name = _PIPELINES[command]
    return getattr(import_module(f'swift.megatron.pipelines.train.{module_name}'), class_name)


def _expand_config_file(words: list[str], job_environment: JobEnvironment) -> list[str]:
    """If the first word names a config file, replace it with the flags in that file."""
    from swift.cli import main as launcher

    if words and os.path.isfile(words[0]) and os.path.getsize(words[0]) > MAX_CONFIG_BYTES:
        raise SwiftGuardError(
            f'{words[0]} has more than {MAX_CONFIG_BYTES} bytes, which is too large for a config file. '
            'If it is a dataset, pass it with --dataset.'
        )
    with job_environment():
        return usage.expand_config_file(words, launcher.parse_yaml_args)


def _unsupported_job_kind(words: list[str]) -> str | None:
    """Return `Ray`, `GRPO` or `GKD` for a job that needs more processes than its ranks, and None for any other job.

    This runs before the flags are checked for typos, because a Ray job has flags that only Ray's launcher knows.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--rlhf_type', '--rlhf-type', nargs='?', const='', default='')
    parser.add_argument('--use_ray', '--use-ray', nargs='?', const='true', default='false')
    given, _ = parser.parse_known_args(words)
    if given.use_ray.lower() in ('true', 'yes', 't', 'y', '1'):
        return 'Ray'
    if given.rlhf_type in ROLLOUT_METHODS:
        return given.rlhf_type.upper()
    return None


def _has_local_models(words: list[str]) -> bool:
    """Return whether a GKD job has no teacher server, and the configs of both its models can be read from folders."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--model', nargs='?')
    parser.add_argument('--teacher_model', '--teacher-model', nargs='?')
    parser.add_argument('--teacher_model_server', '--teacher-model-server', nargs='?')
    given, _ = parser.parse_known_args(words)
    if given.teacher_model_server or not given.model or not given.teacher_model:
        return False
    folders = [os.path.expanduser(folder) for folder in (given.model, given.teacher_model)]
    try:
        return all(read_json(Path(folder, 'config.json')) for folder in folders)
    except OSError:
        return False


def _read_count(variable: str) -> int:
    """Read NNODES or NPROC_PER_NODE. For torchrun's format `MIN:MAX`, return MAX."""
    text = os.environ.get(variable, '1')
    match = re.fullmatch(r'(?:\d+:)?([1-9]\d{0,8})', text.strip())
    if not match:
        raise SwiftGuardError(
            f'{variable}={text[:40]!r} is not a positive integer. Set it to the number that the job will use.'
        )
    return int(match[1])


def _parse_given_flags(command: str, words: list[str]) -> Json:
    """Return the flags that `words` gives, with the types that ms-swift's parser gives them.

    The parser would normally go on to build ms-swift's arguments object, which starts the distributed run. Here it
    stops after parsing.
    """
    from transformers import HfArgumentParser

    def parse_without_defaults(parser: argparse.ArgumentParser, words: list[str], **_: object) -> object:
        for action in parser._actions:
            action.default = argparse.SUPPRESS
        return parser.parse_known_args(words)

    def raise_instead_of_exiting(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise SwiftGuardError(f'{message[:1].upper()}{message[1:600]}.')

    with swapped(HfArgumentParser, parse_args_into_dataclasses=parse_without_defaults, error=raise_instead_of_exiting):
        given, unparsed_words = swift.utils.parse_args(_pipeline_class(command).args_class, words)
    if unparsed_words and not getattr(given, 'ignore_args_error', False):
        raise SwiftGuardError(
            f'{unparsed_words[0][:200]!r} does not belong to any flag. Check the quotes and backslashes before it.'
        )
    return vars(given)
