"""The name of every patch, and where its file is.

This module loads no patch, so a plain `import swift` can check the user's choice of patches cheaply.
"""

from itertools import chain
from pathlib import Path

from swift_guard import settings
from swift_guard.errors import SwiftGuardError
from swift_guard.patching.profiles import GROUPS

# Area -> its patches. The areas are the values of `area` in `swift-guard patches --json`, so they must not change.
# Patches are listed, and not searched for, so that a missing file is an error and not a silently missing fix.
NAMES = {
    'device': [
        'device-placement',
        'device-binding',
        'reference-placement',
        'placement-audit',
        'backend-check',
        'mindspeed-repatch',
    ],
    'data': ['dataset-once', 'dataset-cache', 'dataset-reader', 'dataset-reuse', 'tokenise-once', 'message-fields'],
    'attention': [
        'flash-attn-single-load',
        'flash-attn-live-operators',
        'attention-probe',
        'attention-errors',
        'varlen-check',
        'flash-version-flag',
        'fused-padding',
        'fla-modules',
    ],
    'gradients': [
        'sharded-grad-norm',
        'replicated-grad-norm',
        'expert-grad-norm',
        'expert-gradients',
        'gated-delta-gradients',
        'fsdp-lone-shard',
        'mtp-context-parallel',
        'fp32-optimizer-shards',
        'fp32-model-access',
        'offload-fp32-gradients',
        'fp16-overflow',
        'aux-loss',
        'recompute-padding',
        'frozen-router-bias',
        'router-bias-precision',
        'lora-gradients',
    ],
    'dpo': ['reference-model', 'reference-check', 'reference-eval-mode', 'loss-type'],
    'methods': ['score-head', 'score-head-loading', 'reward-margin', 'loss-normalisation', 'teacher-vocabulary'],
    'flags': ['ignored-flags', 'job-checks'],
    'evaluation': ['whole-evaluation', 'epoch-ends'],
    'lora': [
        'lora-flags',
        'lora-replicas',
        'lora-targets',
        'lora-merge',
        'fewer-merges',
        'lora-reshard',
        'whole-adapter',
        'adapter-targets',
        'expert-adapter',
        'adapter-reload',
        'router-adapter',
        'adapter-names',
        'adapter-empty-bias',
    ],
    'checkpoint': [
        'whole-checkpoints',
        'background-saves',
        'checkpoint-checksums',
        'checkpoint-links',
        'best-checkpoint',
        'auto-resume',
        'run-owner',
        'output-dir-check',
        'offload-checkpoint',
        'resume-adam-step',
        'resume-precision-aware',
        'resume-remainders',
        'resume-rng',
        'resume-layout',
        'resume-virtual-stages',
        'resume-position',
        'resume-schedule',
        'export-mtp',
        'shard-size',
        'resume-replacements',
        'export-dtype',
        'side-files',
    ],
    'models': [
        'mlp-names',
        'expert-layout',
        'missing-head',
        'speech-weights',
        'config-keys',
        'moe-routing',
        'llama4-attention',
        'llama4-images',
        'muse-lora',
        'ngram-gradients',
        'model-config',
        'weight-names',
        'deepstack-features',
        'glm-images',
        'glm-videos',
    ],
    'supervise': ['watchdog', 'preemption', 'nan-origin', 'skip-non-finite', 'restart-keys', 'same-stack'],
    'launcher': ['launcher-signals', 'launcher-usage', 'quiet-console'],
    'speed': [
        'balance',
        'lean-head',
        'precompute-reference',
        'share-prefix',
        'dpo-syncs',
        'offload-threads',
        'gc-freeze',
        'mask-on-device',
        'attention-recompute',
        'boundary-syncs',
        'keep-activations',
        'expert-join',
        'host-copies',
        'save-threads',
    ],
    'releases': [
        'torch-jit-script',
        'bridge-unwrap-model',
        'async-save-module',
        'tensor-pickles',
        'padding-mask-split',
        'mtp-refusal',
        'fsdp-refusal',
        'query-norm-refusal',
    ],
    'pace': ['throughput', 'slow-ranks', 'timeline', 'tracker-run'],
}
# Area -> the feature folder that holds its patches.
_FEATURE_OF_AREA = {
    'device': 'placement',
    'data': 'datasets',
    'attention': 'attention',
    'gradients': 'training',
    'dpo': 'training',
    'methods': 'training',
    'flags': 'flags',
    'evaluation': 'training',
    'lora': 'checkpoints',
    'checkpoint': 'checkpoints',
    'models': 'models',
    'supervise': 'supervision',
    'launcher': 'supervision',
    'speed': 'speed',
    'releases': 'releases',
    'pace': 'telemetry',
}
# launcher-usage checks the command line, and shares that code with the other checks of flags.
_FEATURE_OF_PATCH = {'launcher-usage': 'flags'}

# The names of patches that have been removed, each with the reason. A user's scripts may still name them.
RETIRED: dict[str, str] = {}


def _area_of(name: str) -> str:
    for area, names in NAMES.items():
        if name in names:
            return area
    raise KeyError(name)


def all_names() -> list[str]:
    return list(chain.from_iterable(NAMES.values()))


def source_file(name: str) -> str:
    """Return a patch's path within the package, such as `datasets/patch_dataset_once.py`."""
    feature = _FEATURE_OF_PATCH.get(name) or _FEATURE_OF_AREA[_area_of(name)]
    return f'{feature}/patch_{name.replace("-", "_")}.py'


def module_name(name: str) -> str:
    """Return a patch's module, such as `swift_guard.datasets.patch_dataset_once`."""
    return 'swift_guard.' + source_file(name).removesuffix('.py').replace('/', '.')


def has_every_file() -> bool:
    """Return whether each patch's source file is installed."""
    package = Path(__file__).parents[1]
    return all((package / source_file(name)).is_file() for name in all_names())


def check_chosen_names() -> None:
    """Raise for a word in SWIFT_GUARD_ENABLE or SWIFT_GUARD_DISABLE that is neither a patch nor a group."""
    _check_words(settings.ENABLE, also_accepted=set(RETIRED))
    _check_words(settings.DISABLE, also_accepted={*RETIRED, 'all'})


def _check_words(setting: settings.Setting[frozenset[str]], also_accepted: set[str]) -> None:
    known = [*all_names(), *GROUPS]
    for word in sorted(setting.get()):
        if word not in known and word not in also_accepted:
            raise SwiftGuardError(
                f'{setting.name} names {word!r}, which is not a patch.{settings.did_you_mean(word, known)} '
                '`swift-guard patches` lists the patches and their groups.'
            )
