"""The only code that changes upstream's behaviour, one file a fix. These files import torch only when called."""

from importlib import import_module

from swift_guard import settings
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch

# Where two patches wrap one function, the later is the outer.
_NAMES = (
    'backend-check',
    'device-binding',
    'device-placement',
    'placement-audit',
    'reference-placement',
    'reference-model',
    'reference-check',
    'reference-eval-mode',
    'loss-type',
    'ignored-flags',
    'lora-flags',
    'lora-replicas',
    'lora-targets',
    'best-checkpoint',
    'mindspeed-repatch',
    'flash-attn-single-load',
    'flash-attn-live-operators',
    'flash-version-flag',
    'attention-probe',
    'attention-errors',
    'varlen-check',
    'fused-padding',
    'fla-modules',
    'same-stack',
    'dataset-reader',
    'dataset-reuse',
    'tokenise-once',
    'dataset-cache',
    'dataset-once',
    'sharded-grad-norm',
    'replicated-grad-norm',
    'expert-grad-norm',
    'expert-gradients',
    'gated-delta-gradients',
    'fsdp-lone-shard',
    'mtp-context-parallel',
    'lean-head',
    'precompute-reference',
    'fp32-optimizer-shards',
    'offload-fp32-gradients',
    'offload-checkpoint',
    'resume-adam-step',
    'resume-precision-aware',
    'resume-remainders',
    'resume-rng',
    'resume-layout',
    'resume-virtual-stages',
    'export-mtp',
    'output-dir-check',
    'checkpoint-checksums',
    'whole-checkpoints',
    'checkpoint-links',
    'auto-resume',
    'restart-keys',
    'nan-origin',
    'watchdog',
    'preemption',
    'run-owner',
    'launcher-signals',
    'launcher-usage',
)

PATCHES: list[Patch] = [import_module(f'{__name__}.{name.replace("-", "_")}').PATCH for name in _NAMES]


def check_disabled_names() -> None:
    for name in sorted(settings.DISABLE.get() - {'all', *_NAMES}):
        raise SwiftGuardError(
            f'SWIFT_GUARD_DISABLE names {name!r}, which is not a patch.{settings.did_you_mean(name, _NAMES)} '
            '`swift-guard patches` lists them.'
        )
