"""Every SWIFT_GUARD_* environment variable. The table in docs/settings.md is generated from this file."""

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
MAX_VALUE_LENGTH = 4096  # characters
# The memory that a program can use on each device, in GiB. It is a little less than the vendor's figure.
DEVICE_GIB = {'H200': 140, 'H100': 79, 'A100': 79, 'A800': 79, 'H20': 95, '910B': 61}

_MAX_COUNT = 1_000_000_000
_MAX_SECONDS = 1_000_000
_MAX_TFLOPS = 1_000_000
_SWITCH_WORDS = {'0': False, 'false': False, 'off': False, '1': True, 'true': True, 'on': True}

ALL: list['Setting[Any]'] = []  # each Setting adds itself


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One environment variable. It is read again at every use, so a program may set it late."""

    name: str
    default: str
    accepts: str  # the valid values, in words that complete "Set it to ..."
    parse: Callable[[str], T]  # raises ValueError or LookupError for invalid text
    meaning: str
    with_fast: str | None = None  # for a speed option: the value that replaces the default under SWIFT_GUARD_FAST=1

    def __post_init__(self) -> None:
        ALL.append(self)

    def is_set(self) -> bool:
        return bool(os.environ.get(self.name, '').strip())

    def is_implied(self) -> bool:
        """Return whether this is a speed option that is on only because of SWIFT_GUARD_FAST=1."""
        return self.with_fast is not None and not self.is_set() and FAST.get()

    def is_changed(self) -> bool:
        """Return whether the user has set this variable to a value other than the default."""
        return self.is_set() and self.get() != self.parse(self.default)

    def how_to_turn_off(self) -> str:
        """Return words such as `unset NAME`, for a message. Under SWIFT_GUARD_FAST=1, an unset speed option is on."""
        if self.with_fast is not None and FAST.get():
            return f'set {self.name}={self.default}'
        return f'unset {self.name}'

    def as_set(self) -> str:
        """Return `NAME=value` for a message, with the variable that the user has set."""
        if self.is_implied():
            return FAST.as_set()
        value = self.get()
        if value is True:
            return f'{self.name}=1'
        return f'{self.name}={value}'

    def get(self) -> T:
        """Return the current value, or raise if it is not valid. An empty variable counts as not set."""
        text = os.environ.get(self.name, '').strip()
        if not text and self.with_fast and FAST.get():
            text = self.with_fast
        text = text or self.default
        if len(text) > MAX_VALUE_LENGTH:
            raise SwiftGuardError(f'{self.name} is longer than {MAX_VALUE_LENGTH} characters. Shorten or unset it.')
        try:
            return self.parse(text)
        except (ValueError, LookupError):
            raise SwiftGuardError(f'{self.name}={text!r} is not valid. Set it to {self.accepts}.') from None


def _choice(name: str, choices: tuple[str, ...], meaning: str) -> Setting[str]:
    """Declare a setting that takes one of a few words. The first word is the default."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(text)
        return text.lower()

    accepts = ' or '.join(f'`{choice}`' for choice in choices)
    return Setting(name, choices[0], accepts, parse, meaning)


def _switch(name: str, meaning: str, *, with_fast: str | None = None) -> Setting[bool]:
    """Declare a setting that is on or off. The default is off."""
    return Setting(name, '0', '`0` or `1`', lambda text: _SWITCH_WORDS[text.lower()], meaning, with_fast)


def _count(name: str, meaning: str) -> Setting[int]:
    """Declare a setting that takes a count. The default is 0."""

    def parse(text: str) -> int:
        count = int(text)
        if not 0 <= count <= _MAX_COUNT:
            raise ValueError(text)
        return count

    return Setting(name, '0', f'an integer from 0 to {_MAX_COUNT}', parse, meaning)


def _seconds(name: str, default: int, meaning: str, *, or_never: bool = False) -> Setting[float]:
    """Declare a setting that takes a time. With `or_never`, 0 is accepted and means no limit."""

    def parse(text: str) -> float:
        seconds = float(text)
        if or_never and seconds == 0:
            return seconds
        if not 0 < seconds <= _MAX_SECONDS:
            raise ValueError(text)
        return seconds

    accepts = f'a number of seconds above 0, up to {_MAX_SECONDS}'
    if or_never:
        accepts += ', or `0` for never'
    return Setting(name, str(default), accepts, parse, meaning)


def _parse_tflops(text: str) -> float:
    tflops = float(text)
    if not 0 <= tflops <= _MAX_TFLOPS:
        raise ValueError(text)
    return tflops


@functools.cache
def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.lower().replace(',', ' ').split())


def _parse_encoding(text: str) -> str:
    if text:
        'a'.encode(text).decode(text)  # raises unless Python knows this as an encoding of text
    return text.lower()


def _parse_device(text: str) -> str:
    if device_bytes(text) == 0:
        return ''
    return text


def _parse_spare_memory(text: str) -> str:
    """Return `auto`, a valid size as it is written, or an empty text for off."""
    if text.lower() in ('off', 'false', '0'):
        return ''
    if text.lower() == 'auto':
        return 'auto'
    size_bytes(text)
    return text


def size_bytes(text: str) -> int:
    """Return the bytes in a size such as `20GiB` or `512MiB`. The unit is required."""
    size = re.fullmatch(r'(\d{1,7}(?:\.\d+)?) ?([KMGT])(?:i?B)?', text, re.IGNORECASE)
    if size is None:
        raise ValueError(text)
    power = 'KMGT'.index(size[2].upper()) + 1
    return int(float(size[1]) * 1024**power)


def device_bytes(text: str) -> int:
    """Return the memory of a device that is given by name or by size, such as `H200` or `48GiB`. No text gives 0."""
    if not text:
        return 0
    if text.upper() in DEVICE_GIB:
        return DEVICE_GIB[text.upper()] * 2**30
    # "GB" is read as GiB too, because that is what vendors mean by it.
    size = re.fullmatch(r'(\d{1,5}(?:\.\d+)?) ?(?:Gi?B?)?', text, re.IGNORECASE)
    if size is None or float(size[1]) == 0:
        raise ValueError(text)
    return int(float(size[1]) * 2**30)


PROFILE = _choice(
    'SWIFT_GUARD_PROFILE',
    ('full', 'correctness', 'core'),
    '`core` is the three core fixes. `correctness` adds the fixes of wrong results and crashes. `full` is every patch.',
)
ENABLE = Setting(
    'SWIFT_GUARD_ENABLE',
    '',
    'names of patches or groups, separated by commas',
    _parse_names,
    'Adds patches to the profile.',
)
DISABLE = Setting(
    'SWIFT_GUARD_DISABLE',
    '',
    'names of patches or groups, separated by commas, or `all`',
    _parse_names,
    'Turns patches off. The portable backend stays on, and `swift_guard.json` is still written.',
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
    'In the attention test before training, a kernel that takes longer than this, with compilation, counts as hung.',
)
FUSED_PADDING = _choice(
    'SWIFT_GUARD_FUSED_PADDING',
    ('dense', 'all'),
    '`dense` pads the batches for cuDNN attention only in models without experts. `all` pads them in MoE models too, '
    'where the pad tokens change the routing statistics.',
)
LORA_FLAGS = _choice(
    'SWIFT_GUARD_LORA_FLAGS',
    ('warn', 'apply'),
    '`apply` makes `--lora_dropout` and `--use_rslora` take effect. '
    'Do not change this setting when you continue to train an rsLoRA adapter.',
)
AUX_LOSS = _choice(
    'SWIFT_GUARD_AUX_LOSS',
    ('warn', 'apply'),
    "`apply` gives a MoE model's load-balancing loss and z-loss the strength that their coefficients state, in every "
    'layout. A coefficient that was tuned without this setting must be tuned again.',
)
HEARTBEAT_TIMEOUT = _seconds(
    'SWIFT_GUARD_HEARTBEAT_TIMEOUT',
    30,
    'A node that sends no heartbeat for this long, in start-up or after a stall, counts as dead. '
    'A busy node still sends heartbeats, so slow steps do not trigger this.',
)
FILE_WAIT = _seconds(
    'SWIFT_GUARD_FILE_WAIT', 120, 'How long a rank waits until it can see a dataset file that another node wrote.'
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
    'What happens to processes that the job leaves running. `auto` ends them unless the job succeeded. '
    'You can set it for the job, or in the environment of one such process.',
)
STORE_TOKENS = _choice(
    'SWIFT_GUARD_STORE_TOKENS',
    ('known', 'always'),
    '`always` tokenises each row only once, even if the template runs code from a plugin. '
    'Set it only if a row always encodes to the same tokens.',
)
ENCODING = Setting(
    'SWIFT_GUARD_ENCODING',
    '',
    "one of Python's names for an encoding, such as `big5` or `cp1252`",
    _parse_encoding,
    'The encoding of dataset files that are not UTF-8, UTF-16 or UTF-32. If this is not set, only GB18030 is tried.',
)
RESUME = _choice(
    'SWIFT_GUARD_RESUME',
    ('off', 'auto'),
    '`auto` continues from the newest complete checkpoint in `--output_dir`, if there is one.',
)
MERGE = _choice(
    'SWIFT_GUARD_MERGE',
    ('every-save', 'last-and-best'),
    '`last-and-best` makes a LoRA job write the merged model only for its last checkpoint and for each new best one. '
    'The merged model of the earlier best checkpoint is then deleted.',
)
SAVE_MEMORY = Setting(
    'SWIFT_GUARD_SAVE_MEMORY',
    '128GiB',
    'a size such as `64GiB`',
    size_bytes,
    'With `--async_save true`, the most host memory that rank 0 fills with safetensors that wait for the disk. Beyond '
    'that, the save waits. One shard is always allowed. If this is not set, the cap is also at most half of the free '
    'memory.',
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
    _parse_device,
    "`plan` compares its memory estimate with this device's memory. If this is not set, the device is a 910B for a job "
    "that sets any of Ascend's variables, and otherwise an H200.",
)
FAST = _switch(
    'SWIFT_GUARD_FAST',
    'Turns on every speed option that applies to the job, and lists them in the log. '
    "An option's own variable overrides this.",
)
LEAN_HEAD = _switch(
    'SWIFT_GUARD_LEAN_HEAD',
    'Turns on chunked cross-entropy, which runs the output layer on supervised tokens only and never holds all logits.',
    with_fast='1',
)
PRECOMPUTE_REFERENCE = _switch(
    'SWIFT_GUARD_PRECOMPUTE_REFERENCE',
    "Computes DPO's reference log-probabilities once, and trains without the reference model.",
    with_fast='1',
)
BALANCE = _switch(
    'SWIFT_GUARD_BALANCE', "Distributes each step's samples over ranks and micro-batches by their cost.", with_fast='1'
)
BALANCE_TOKENS = _count(
    'SWIFT_GUARD_BALANCE_TOKENS',
    'The most tokens in a balanced micro-batch, padding included. '
    'With `0`, a balanced job needs no more memory than the same job without balancing.',
)
SHARE_PREFIX = _switch(
    'SWIFT_GUARD_SHARE_PREFIX',
    "Computes a prefix only once if several samples of a micro-batch begin with it, such as a DPO pair's prompt.",
    with_fast='1',
)
KEEP_ACTIVATIONS = Setting(
    'SWIFT_GUARD_KEEP_ACTIVATIONS',
    'off',
    '`off`, `auto` or a size such as `20GiB`',
    _parse_spare_memory,
    'With `--recompute_granularity full`, each micro-batch keeps the activations of as many layers as fit in this much '
    'memory per device. `auto` uses the memory that the job leaves free.',
    with_fast='auto',
)
PEAK_TFLOPS = Setting(
    'SWIFT_GUARD_PEAK_TFLOPS',
    '0',
    f'a number from 0 to {_MAX_TFLOPS}',
    _parse_tflops,
    "One device's peak TFLOPS, for the logged MFU. With `0`, the peak of a known NVIDIA GPU is used, "
    'and MFU is not logged on other devices.',
)
SKIP_NON_FINITE = _count(
    'SWIFT_GUARD_SKIP_NON_FINITE',
    'How many steps with a NaN or infinite gradient may be skipped, over all launches of a job.',
)
CONSOLE = _choice(
    'SWIFT_GUARD_CONSOLE',
    ('full', 'quiet'),
    '`quiet` shows progress, warnings and diagnoses, and keeps the full log in `--output_dir`.',
)


def values() -> Json:
    """Return the value of every setting except ENABLE and DISABLE. swift_guard.json lists the patches separately."""
    return {setting.name: setting.get() for setting in ALL if setting not in (ENABLE, DISABLE)}


def speed_options() -> list[Setting[Any]]:
    """Return the settings that SWIFT_GUARD_FAST=1 turns on."""
    return [setting for setting in ALL if setting.with_fast]


def implied_by_fast() -> list[str]:
    """Return the names of the speed options that are on only because of SWIFT_GUARD_FAST=1."""
    return [setting.name for setting in ALL if setting.is_implied()]


def on_cpu() -> bool:
    """Return whether the user has asked to train on the CPU."""
    return DEVICE.get() == 'cpu'


def portable_kernels() -> bool:
    """Return whether plain-PyTorch kernels take the place of Transformer Engine."""
    return KERNELS.get() == 'torch' or on_cpu()


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the nearest known word. It is empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    if not nearest:
        return ''
    return f' Did you mean {nearest[0]}?'


def unknown_variables() -> list[str]:
    """Return a warning for each SWIFT_GUARD_* variable that is set but is no setting of ours."""
    known = [setting.name for setting in ALL]
    warnings = []
    for name in os.environ:
        if name.startswith(PREFIX) and name not in known:
            warnings.append(f'{name} is not a swift-guard setting and has no effect.{did_you_mean(name, known)}')
    return warnings
