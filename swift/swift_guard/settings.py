"""Every SWIFT_GUARD_* variable. docs/settings.md is generated from this file."""

import difflib
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

from swift_guard.errors import SwiftGuardError
from swift_guard.upstream import Json, T

PREFIX = 'SWIFT_GUARD_'
MAX_VALUE_LENGTH = 4096
DEVICE_GIB = {'H200': 140, 'H100': 79, 'A100': 79, 'A800': 79, 'H20': 95, '910B': 61}  # what a program can have

ALL: list['Setting[Any]'] = []


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    default: str
    accepts: str
    parse: Callable[[str], T]
    meaning: str

    def __post_init__(self) -> None:
        ALL.append(self)

    def is_set(self) -> bool:
        return bool(os.environ.get(self.name, '').strip())

    def is_changed(self) -> bool:
        """Whether the user has set a value other than the default."""
        return self.get() != self.parse(self.default)

    def as_set(self) -> str:
        """`NAME=value`, for a message."""
        return f'{self.name}={self.get() if self.get() is not True else 1}'

    def get(self) -> T:
        text = os.environ.get(self.name, '').strip() or self.default
        if len(text) > MAX_VALUE_LENGTH:
            raise SwiftGuardError(f'{self.name} is longer than {MAX_VALUE_LENGTH} characters. Shorten or unset it.')
        try:
            return self.parse(text)
        except (ValueError, LookupError):
            raise SwiftGuardError(f'{self.name}={text!r} is not valid. Set it to {self.accepts}.') from None


def _choice(name: str, choices: tuple[str, ...], meaning: str) -> Setting[str]:
    accepts = ' or '.join(f'`{choice}`' for choice in choices)
    return Setting(name, choices[0], accepts, lambda text: choices[choices.index(text.lower())], meaning)


def _switch(name: str, meaning: str) -> Setting[bool]:
    words = ('0', '1', 'false', 'true', 'off', 'on')
    return Setting(name, '0', '`0` or `1`', lambda text: words.index(text.lower()) % 2 == 1, meaning)


def _count(name: str, meaning: str) -> Setting[int]:
    def parse(text: str) -> int:
        if not 0 <= int(text) <= 1_000_000_000:
            raise ValueError(text)
        return int(text)

    return Setting(name, '0', 'a whole number from 0 to 1000000000', parse, meaning)


def _tflops(text: str) -> float:
    if not 0 <= float(text) <= 1_000_000:
        raise ValueError(text)
    return float(text)


def device_bytes(text: str) -> int:
    """0 for no text."""
    if text.upper() in DEVICE_GIB or not text:
        return DEVICE_GIB.get(text.upper(), 0) << 30
    # Vendors say GB for GiB.
    if not (size := re.fullmatch(r'(\d{1,5}(?:\.\d+)?) ?(?:Gi?B?)?', text, re.IGNORECASE)) or not float(size[1]):
        raise ValueError(text)
    return int(float(size[1]) * 2**30)


@functools.cache
def _names(text: str) -> frozenset[str]:
    return frozenset(text.lower().replace(',', ' ').split())


def _seconds(name: str, default: int, meaning: str, *, or_never: bool = False) -> Setting[float]:
    def parse(text: str) -> float:
        if not (0 < float(text) <= 1_000_000 or (or_never and float(text) == 0)):
            raise ValueError(text)
        return float(text)

    accepts = 'a number of seconds above 0, up to 1000000' + (', or `0` for never' if or_never else '')
    return Setting(name, str(default), accepts, parse, meaning)


PROFILE = _choice(
    'SWIFT_GUARD_PROFILE',
    ('full', 'correctness', 'core'),
    '`core` is the three core fixes. `correctness` adds the fixes of wrong results and crashes. `full` is every patch.',
)
ENABLE = Setting(
    'SWIFT_GUARD_ENABLE', '', 'names of patches or groups, separated by commas', _names, 'Adds patches to the profile.'
)
DISABLE = Setting(
    'SWIFT_GUARD_DISABLE',
    '',
    'names of patches or groups, separated by commas, or `all`',
    _names,
    'Switches patches off. The portable backend and the run record stay on.',
)
DEVICE = _choice(
    'SWIFT_GUARD_DEVICE',
    ('auto', 'cpu'),
    '`cpu` hides any accelerator, runs over gloo and implies the `torch` kernels.',
)
KERNELS = _choice(
    'SWIFT_GUARD_KERNELS',
    ('native', 'torch'),
    '`torch` uses plain-PyTorch kernels in place of Transformer Engine and fla.',
)
PROBE_TIMEOUT = _seconds(
    'SWIFT_GUARD_PROBE_TIMEOUT',
    300,
    'An attention kernel that takes longer than this in the probe, compilation included, counts as hung.',
)
FUSED_PADDING = _choice(
    'SWIFT_GUARD_FUSED_PADDING',
    ('dense', 'all'),
    'Which models get padded for cuDNN attention. In a MoE model, pad tokens enter the routing statistics.',
)
LORA_FLAGS = _choice(
    'SWIFT_GUARD_LORA_FLAGS',
    ('warn', 'apply'),
    '`apply` makes `--lora_dropout` and `--use_rslora` take effect. Keep one value for the life of an rsLoRA adapter.',
)
HEARTBEAT_TIMEOUT = _seconds(
    'SWIFT_GUARD_HEARTBEAT_TIMEOUT',
    30,
    'A node that is silent for this long, in start-up or after a stall, counts as dead. Slow work is not silence.',
)
FILE_WAIT = _seconds(
    'SWIFT_GUARD_FILE_WAIT', 120, 'How long a rank waits for a dataset file that another node has written to show up.'
)
HANG_TIMEOUT = _seconds(
    'SWIFT_GUARD_HANG_TIMEOUT',
    3600,
    'A job in which no rank has made progress for this long is ended. On an NPU the default is at most 95% of '
    '`HCCL_EXEC_TIMEOUT`, which is 1836 unless set.',
    or_never=True,
)
GRACE = _seconds('SWIFT_GUARD_GRACE', 600, 'After SIGTERM, how long the ranks have to finish their step and save.')
LEFTOVERS = _choice(
    'SWIFT_GUARD_LEFTOVERS',
    ('auto', 'keep', 'end'),
    'Processes that the job leaves running. `auto` ends them unless it succeeded. Set it for one process or for all.',
)
STORE_TOKENS = _choice(
    'SWIFT_GUARD_STORE_TOKENS',
    ('known', 'always'),
    "`always` stores tokens for a plugin's template too. Set it only if a row always encodes to the same tokens.",
)
ENCODING = Setting(
    'SWIFT_GUARD_ENCODING',
    '',
    "one of Python's names for an encoding, such as `big5` or `cp1252`",
    lambda text: text and 'a'.encode(text).decode(text) and text.lower(),
    'The encoding of dataset files that are not UTF-8, UTF-16 or UTF-32. Unset, only GB18030 is guessed.',
)
RESUME = _choice(
    'SWIFT_GUARD_RESUME',
    ('off', 'auto'),
    '`auto` continues from the newest whole checkpoint in `--output_dir`, if there is one.',
)
MODE = _choice(
    'SWIFT_GUARD_MODE',
    ('train', 'plan', 'rehearse', 'verify'),
    'Runs `swift-guard plan`, `rehearse` or `verify` in place of each `megatron` training command of a script.',
)
VERIFY_TIMEOUT = _seconds(
    'SWIFT_GUARD_VERIFY_TIMEOUT', 900, 'How long `verify` waits for the other nodes to start, and for each of its runs.'
)
PLAN_DEVICE = Setting(
    'SWIFT_GUARD_PLAN_DEVICE',
    '',
    ', '.join(f'`{name}`' for name in DEVICE_GIB) + ' or a size such as `48GiB`',
    lambda text: text if device_bytes(text) else '',
    "What `plan` compares with. Unset, it is a 910B if the job sets any of Ascend's variables, and else an H200.",
)
LEAN_HEAD = _switch(
    'SWIFT_GUARD_LEAN_HEAD', 'Runs the output layer and the loss on supervised tokens only, and never holds all logits.'
)
PRECOMPUTE_REFERENCE = _switch(
    'SWIFT_GUARD_PRECOMPUTE_REFERENCE',
    "Computes DPO's reference log-probabilities once, and trains without the reference model.",
)
BALANCE = _switch('SWIFT_GUARD_BALANCE', "Deals each step's rows over ranks and micro-batches by their cost.")
BALANCE_TOKENS = _count(
    'SWIFT_GUARD_BALANCE_TOKENS',
    "The most tokens in a balanced micro-batch, padding included. With `0` it needs no more memory than stock's.",
)
PEAK_TFLOPS = Setting(
    'SWIFT_GUARD_PEAK_TFLOPS',
    '0',
    'a number from 0 to 1000000',
    _tflops,
    "One device's peak, for the logged MFU. With `0` it is that of a known NVIDIA GPU, and otherwise MFU is left out.",
)
SKIP_NON_FINITE = _count(
    'SWIFT_GUARD_SKIP_NON_FINITE', 'How many steps whose gradient is not finite are skipped, over all starts of a job.'
)
CONSOLE = _choice(
    'SWIFT_GUARD_CONSOLE',
    ('full', 'quiet'),
    '`quiet` shows progress, warnings and verdicts, and keeps the full log in `--output_dir`.',
)


def values() -> Json:
    """Every setting as JSON, except the two lists of names, which a record keeps separately."""
    return {setting.name: setting.get() for setting in ALL if setting not in (ENABLE, DISABLE)}


def on_cpu() -> bool:
    return DEVICE.get() == 'cpu'


def portable_kernels() -> bool:
    return KERNELS.get() == 'torch' or on_cpu()


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean {nearest[0]}?' if nearest else ''


def unknown_variables() -> list[str]:
    """One sentence for each SWIFT_GUARD_* variable that is set but means nothing."""
    known = [setting.name for setting in ALL]
    unknown = (name for name in os.environ if name.startswith(PREFIX) and name not in known)
    return [f'{name} is not a swift-guard setting and has no effect.{did_you_mean(name, known)}' for name in unknown]
