"""ngram-gradients: count the gradients of the n-gram layer of `qwen4_exp` once under sequence parallelism.

Upstream: the layer that adds the n-gram embedding gathers the complete sequence on every tensor-parallel rank. It also
marks its weights with `sequence_parallel`, which makes Megatron sum their gradients over those ranks.

Problem: each rank already has the gradient of all tokens, so the sum is too large by the TP size.

Fix: remove the mark.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.models.evidence import jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, Versions, WrongResult, events

_LAYER_CLASS = 'Qwen4ExpTextPLELayer'

PATCH = Patch(
    group='results',
    fault='Under sequence parallelism, the gradients of the n-gram layer of `qwen4_exp` are multiplied by the TP size.',
    retire_when='mcore-bridge no longer sums the gradients of that layer over the tensor-parallel ranks.',
    changes_numbers='The n-gram layer of `qwen4_exp` gets the same gradients as on one rank.',
    versions=MCORE_BRIDGE,
    fault_in={f'mcore_bridge.model.modules.ple:{_LAYER_CLASS}': '__init__ forward'},
)


@PATCH.acts(events.BUILD.before)
def do_not_sum_the_gradients(build: events.Build) -> None:
    """Remove the mark from the layer's weights. At this point, LoRA has added its own matrices, with the same mark."""
    for model in build.models:
        for module in model.modules():
            if type(module).__name__ != _LAYER_CLASS:
                continue
            for parameter in module.parameters():
                parameter.sequence_parallel = False


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A `qwen4_exp` model with TP and `--sequence_parallel`',
        consequence='The gradients of the n-gram layer are multiplied by the TP size.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the gradients of this job's n-gram layer",
        releases=Versions('mcore-bridge', below='1.8'),
    )
)
def ngram_gradients_multiplied(job: JobFacts) -> str | None:
    if job.is_export or not job.has_sequence_parallel or not jobs.has_model(job, 'qwen4_exp'):
        return None
    if job.is_lora:
        is_trained = jobs.targets_layer(job, 'key_proj', 'value_proj')
    else:
        is_trained = not job['freeze_llm'] or job['language_model_only']
    if not is_trained:
        return None
    return f'The job trains the n-gram layer with TP {job.tp} and sequence parallelism.'
