"""score-head: initialise the new head of a reward model or a classifier.

Upstream: ms-swift builds the model without initialising its weights, because a checkpoint will overwrite them. For
`--task_type seq_cls`, which reward models use too, mcore-bridge's `GPTModel.__init__` adds a new output layer.

Problem: a language model's checkpoint has no weights for that layer, so it keeps whatever was in memory. The values can
be NaN, and can differ between ranks and between launches.

Fix: fill the head with normally distributed values that depend only on `--seed`, so that it is the same on every rank
and in every layout. If the checkpoint does have a head, it replaces these values later.
"""

import re
from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.upstream import Arguments, Model, Original, torch

PATCH = Patch(
    group='results',
    fault='The new head of a reward model or a classifier starts from uninitialised memory.',
    report='https://github.com/modelscope/ms-swift/issues/9370',
    retire_when='mcore-bridge initialises the head.',
    changes_numbers='The initial weights of a new reward or classification head.',
    versions=Versions('mcore-bridge', '1.0', '1.8'),
    fault_in={'mcore_bridge.model.gpt_model:GPTModel': '__init__'},
    needs={'mcore_bridge.model.gpt_model': 'OutputLayerLinear'},
)

# Public reward models and classifiers say so in their names. A checkpoint can be of any kind.
_NAME_OF_A_MODEL_WITH_HEAD = re.compile(r'reward|classif|checkpoint|(\b|_)(p?rm|cls)(\b|_)', re.IGNORECASE)


@PATCH.wraps('swift.megatron.model.utils:get_mcore_model')
def initialise_head(original: Original[list[Model]], args: Arguments, hf_config: object) -> list[Model]:
    """Build the models as upstream does, and then fill each classification head with seeded random values."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear

    models = original(args, hf_config)
    if args.task_type != 'seq_cls':
        return models

    for model in models:
        for module in model.modules():
            if isinstance(module, OutputLayerLinear):
                # A separate generator does not depend on the rank, and leaves the job's random state unchanged.
                generator = torch.Generator().manual_seed(args.seed)
                values = torch.randn(module.weight.shape, generator=generator, device='cpu')
                module.weight.data.copy_(values * model.config.init_method_std)
    return models


@PATCH.detects(
    WrongResult(
        topic=Topic.PREFERENCES,
        when='`--rlhf_type rm` or `--task_type seq_cls` on a model without a head',
        consequence='The head starts from uninitialised memory. Its values can be huge or NaN, and can differ between '
        'ranks.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the initial weights of this job's head",
    )
)
def head_is_not_initialised(job: JobFacts) -> str | Possibly | None:
    if job['task_type'] != 'seq_cls' or job['perform_initialization']:
        return None

    sources = [job.folder_in(flag) for flag in ('mcore_adapter', 'adapters', 'mcore_model')]
    checkpoints = [source for source in sources if source]
    if any(map(_has_trained_head, checkpoints)):
        return None
    if job.is_resume and job.had_on(PATCH.name):  # The head comes from the checkpoint, so the patch changed nothing.
        return None

    model = f'{job["model"]!s:.300}'
    base = job.model.base
    if base and _has_head(base):
        return None
    if base:
        evidence = f'The job needs a classification head, and --model {model} has none.'
    else:
        evidence = f'The job needs a classification head. --model {model} cannot be read, and may have none.'
        if _NAME_OF_A_MODEL_WITH_HEAD.search(Path(model).name) or 'is_reward=True' in str(job['model_meta']):
            return Possibly(evidence)
        evidence += ' The job is affected unless that model is itself a reward model or a classifier.'

    # The checkpoint of a resume has a head, but the first launch of that run had none.
    missing = [checkpoint for checkpoint in checkpoints if not checkpoint.flags]
    if missing and not job.is_resume:
        return Possibly(f'{evidence} The head may have come from {missing[0].path!s:.300}, which has no args.json.')
    return evidence


def _has_trained_head(checkpoint: SavedFolder) -> bool:
    """Return whether a checkpoint or an adapter has a head. A conversion only has the head of its own `--model`."""
    flags = checkpoint.flags
    if flags.get('task_type') == 'seq_cls':
        converts_only_the_model = flags.get('to_mcore') and not flags.get('adapters')
        if not converts_only_the_model:
            return True
        return _has_head(SavedFolder(Path(flags.get('model_dir') or flags['model'])))
    return checkpoint.is_adapter and _has_head(checkpoint)


def _has_head(folder: SavedFolder) -> bool:
    if folder.is_model or folder.is_adapter:
        return any(name.split('.')[-2:] == ['score', 'weight'] for name in folder.tensor_names)
    return 'ForSequenceClassification' in str(folder.config.get('architectures'))
