"""A user's `megatron` command, read as upstream would read it."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from swift_guard.errors import SwiftGuardError
from swift_guard.flags import usage
from swift_guard.patching import swapped
from swift_guard.preflight import changes
from swift_guard.preflight.checks import NotChecked
from swift_guard.settings import did_you_mean
from swift_guard.upstream import ROLLOUT_METHODS, Json, swift

MAX_RANKS, MAX_CONFIG_BYTES = 4096, 1 << 20
TP, PP, CP = 'tensor_model_parallel_size', 'pipeline_model_parallel_size', 'context_parallel_size'
EP, ETP, VPP = 'expert_model_parallel_size', 'expert_tensor_parallel_size', 'virtual_pipeline_model_parallel_size'
FIRST, LAST = 'decoder_first_pipeline_num_layers', 'decoder_last_pipeline_num_layers'
SIZES = {'TP': TP, 'PP': PP, 'CP': CP, 'EP': EP, 'ETP': ETP, 'VPP': VPP}
_PIPELINES = {'sft': ('sft', 'MegatronSft'), 'pt': ('pretrain', 'MegatronPretrain'), 'rlhf': ('rlhf', 'MegatronRLHF')}
_ONE_RANK = (
    *(*SIZES.values(), FIRST, LAST, 'pipeline_model_parallel_layout', 'tp_comm_overlap', 'cp_comm_type'),
    *('account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split', 'moe_enable_deepep'),
    *('microbatch_group_size_per_vp_stage', 'overlap_param_gather_with_optimizer_step', 'moe_token_dispatcher_type'),
)
OwnVariables = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Job:
    command: str
    flags: Json  # only those that were given
    nodes: int = 1
    ranks_per_node: int = 1
    samples: int | None = None  # in an epoch, where the data was read

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def pipeline(self) -> Any:
        return _pipeline(self.command)

    def __getitem__(self, name: str) -> Any:
        """A flag's value, or upstream's default."""
        if name in self.flags:
            return self.flags[name]
        field = self.pipeline.args_class.__dataclass_fields__[name]
        return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

    def changed(self, **changes: object) -> 'Job':
        """A flag changed to None is left out."""
        flags = {name: value for name, value in {**self.flags, **changes}.items() if value is not None}
        return dataclasses.replace(self, flags=flags)

    def on_one_rank(self) -> 'Job':
        return dataclasses.replace(self.changed(**dict.fromkeys(_ONE_RANK)), nodes=1, ranks_per_node=1)

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // max(1, self[TP] * self[PP] * self[CP]))

    @property
    def micro_batches(self) -> int:
        return self['global_batch_size'] // (self['micro_batch_size'] * self.data_parallel_size)

    def rank_variables(self, rank: int) -> dict[str, str]:
        node, local_rank = divmod(rank, self.ranks_per_node)
        values = {'RANK': rank, 'LOCAL_RANK': local_rank, 'NODE_RANK': node, 'GROUP_RANK': node, 'NNODES': self.nodes}
        values.update(WORLD_SIZE=self.world_size, LOCAL_WORLD_SIZE=self.ranks_per_node)
        return {name: str(value) for name, value in values.items()}

    def layout(self) -> str:
        sizes = [f'{short} {self[name]}' for short, name in SIZES.items() if (self[name] or 1) > 1]
        return ', '.join([*sizes, f'DP {self.data_parallel_size}'])


def as_flags(flags: Json) -> str:
    def spelled(value: object) -> str:
        if isinstance(value, list):
            return ' '.join(map(spelled, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    words = [f'--{name} {spelled(value)}' for name, value in flags.items() if value is not None]
    left_out = [f'--{name}' for name, value in flags.items() if value is None]
    return ' '.join([*words, 'without', *left_out] if left_out else words)


def _pipeline(command: str) -> Any:
    from importlib import import_module

    module, name = _PIPELINES[command]
    return getattr(import_module(f'swift.megatron.pipelines.train.{module}'), name)


def _count(variable: str) -> int:
    text = os.environ.get(variable, '1')
    if not (match := re.fullmatch(r'(?:\d+:)?([1-9]\d{0,8})', text.strip())):  # torchrun also takes MIN:MAX
        raise SwiftGuardError(f'{variable}={text[:40]!r} is not a count. Set it to the number that the cluster has.')
    return int(match[1])


def _given_flags(command: str, words: list[str]) -> Json:
    from transformers import HfArgumentParser

    def parse(parser: argparse.ArgumentParser, words: list[str], **_: object) -> object:
        for action in parser._actions:
            action.default = argparse.SUPPRESS
        return parser.parse_known_args(words)

    def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise SwiftGuardError(f'{message[:1].upper()}{message[1:600]}.')

    with swapped(HfArgumentParser, parse_args_into_dataclasses=parse, error=refuse):
        given, rest = swift.utils.parse_args(_pipeline(command).args_class, words)
    if rest and not getattr(given, 'ignore_args_error', False):
        raise SwiftGuardError(f'{rest[0][:200]!r} belongs to no flag. Check the quotes and backslashes before it.')
    return vars(given)


def _with_config_file(words: list[str], own_variables: OwnVariables) -> list[str]:
    from swift.cli import main as launcher

    if words and os.path.isfile(words[0]) and os.path.getsize(words[0]) > MAX_CONFIG_BYTES:
        raise SwiftGuardError(f'{words[0]} is larger than {MAX_CONFIG_BYTES} bytes, so it is not a file of flags.')
    with own_variables():
        return usage.expanded(words, launcher.parse_yaml_args)


def _needs_rollouts(words: list[str]) -> str | None:
    """Asked before the flags are checked, as a Ray job has flags that only Ray's launcher knows."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--rlhf_type', '--rlhf-type', nargs='?', const='', default='')
    parser.add_argument('--use_ray', '--use-ray', nargs='?', const='true', default='false')
    given = parser.parse_known_args(words)[0]
    if given.use_ray.lower() in ('true', 'yes', 't', 'y', '1'):
        return 'Ray'
    return given.rlhf_type.upper() if given.rlhf_type in ROLLOUT_METHODS else None


def read(words: list[str], own_variables: OwnVariables) -> Job:
    """`megatron COMMAND [CONFIG.yaml] [--flag value ...]`. The file's variables are set within `own_variables`."""
    if len(words) < 2 or Path(words[0]).name != 'megatron':
        raise SwiftGuardError("Give the job's whole command, as in: megatron sft --model MODEL --dataset FILE ...")
    if (command := words[1]) not in _PIPELINES:
        raise SwiftGuardError(
            f'`megatron {command[:40]}` is not a training command.{did_you_mean(command[:40], _PIPELINES)} '
            'Use sft, pt or rlhf.'
        )
    changes.require_compatible(changes.CHECKING)
    words = _with_config_file(words[2:], own_variables)
    if method := _needs_rollouts(words):
        raise NotChecked(f'{method} jobs need a rollout engine or other processes beside their ranks.')
    if mistakes := usage.mistakes(words, usage.known_flags(command)):
        raise SwiftGuardError(' '.join(mistakes))
    nodes, ranks = _count('NNODES'), _count('NPROC_PER_NODE')
    if nodes * ranks > MAX_RANKS:
        raise SwiftGuardError(f'NNODES x NPROC_PER_NODE is {nodes * ranks}. At most {MAX_RANKS} ranks can be checked.')
    return Job(command, _given_flags(command, words), nodes, ranks)
