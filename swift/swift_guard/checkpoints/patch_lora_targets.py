"""lora-targets: warn about the layers that `--target_modules all-linear` misses on MindSpeed.

Upstream: `find_all_linears` finds the row- and column-parallel layers by looking for subclasses of `TELinear`.

Problem: MindSpeed replaces these layers with classes that are not such subclasses. So attention's output projection and
the dense MLP's second matrix get no LoRA, and an adapter that has them is loaded without them.

Fix: log a warning that names those layers. The patch does not change what is trained.
"""

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.checkpoints import lora_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Model, Original

PATCH = Patch(
    group='convenience',
    fault="On MindSpeed, `--target_modules all-linear` leaves out attention's output projection and the dense MLP's "
    'second matrix, and an adapter that has them is loaded without them. This patch warns.',
    retire_when="ms-swift recognises MindSpeed's parallel linear layers.",
    needs={'megatron.core.extensions.transformer_engine': 'TEColumnParallelLinear TELinear TERowParallelLinear'},
)


@PATCH.wraps('swift.megatron.utils.utils:find_all_linears')
def find_all_linears_and_warn(
    original: Original[list[str]], model: Model, *args: object, **kwargs: object
) -> list[str]:
    if is_rank_zero():
        _warn_of_missed_layers(model)
    return original(model, *args, **kwargs)


@PATCH.observer
def _warn_of_missed_layers(model: Model) -> None:
    """Warn if the model has parallel linear layers that are not subclasses of TELinear."""
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TELinear, TERowParallelLinear

    missed = set()
    for name, module in model.named_modules():
        if isinstance(module, (TEColumnParallelLinear, TERowParallelLinear)) and not isinstance(module, TELinear):
            # Keep the last two parts of the name, such as `mlp.linear_fc2`, which are the same in every layer.
            missed.add('.'.join(name.split('.')[-2:]))
    if missed:
        warn_once(
            f'With the installed libraries, --target_modules all-linear gives no LoRA to {", ".join(sorted(missed))}. '
            'These layers are not trained. If this job loads an adapter that has LoRA weights for them, those weights '
            'are ignored. To keep them, first merge that adapter into its base model, and train from the merged model.'
        )


def _attention_lora(adapter: SavedFolder) -> set[str]:
    """Return the projections of the language model's attention that have LoRA, such as `o_proj`."""
    projections = set()
    for name in adapter.tensor_names:
        if '.self_attn.' in name and name.endswith('.lora_A.weight') and not lora_facts.is_in_tower(name):
            projections.add(name.split('.')[-3])
    return projections


def _missed_layers(job: JobFacts) -> str | None:
    """Return the evidence that `all-linear` misses layers. Unpatched ms-swift does not record the use of MindSpeed."""
    if not job.is_lora or not lora_facts.uses_all_linear(job):
        return None
    if 'linear_proj' in job['target_modules'] or not lora_facts.targets(job, 'self_attention.linear_proj'):
        return None

    projections = _attention_lora(job.outputs.adapter) if job.outputs.adapter else set()
    if 'o_proj' in projections:
        return None
    if projections & {'q_proj', 'kv_a_proj_with_mqa'}:
        return 'With --target_modules all-linear, the saved adapter has LoRA in attention, but none for o_proj.'

    recorded = job.releases.recorded
    is_portable = job.setting(settings.KERNELS.name) == 'torch' or job.setting(settings.DEVICE.name) == 'cpu'
    if recorded.get('mindspeed') and recorded.get('torch-npu') and not is_portable:
        return f'The job has --target_modules all-linear, and MindSpeed {recorded["mindspeed"]:.40}.'
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='LoRA with `all-linear` on MindSpeed',
        consequence='`linear_proj` and a dense `linear_fc2` get no LoRA, so those layers are not trained.',
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='The model is usable. To train those layers too, name them in `--target_modules`, which has not been '
        'tested on an NPU. For a run without swift-guard, only a saved adapter shows this fault.',
        corrects=None,
    )
)
def layers_without_lora(job: JobFacts) -> str | None:
    if job.is_export:
        return None
    return _missed_layers(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`all-linear` on MindSpeed, and `--adapters` with LoRA on `o_proj`',
        consequence="The adapter's LoRA for `linear_proj` and a dense `linear_fc2` is not loaded, so the job starts "
        'from another model than that adapter.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Merge the adapter into its base model with `swift export --merge_lora true`, and train again from the '
        'merged model.',
        corrects=None,
    )
)
def loaded_adapter_loses_layers(job: JobFacts) -> str | None:
    source = job.folder_in('adapters')
    if source is None or job['mcore_adapter']:
        return None
    evidence = _missed_layers(job)
    if not evidence or 'o_proj' not in _attention_lora(source):
        return None
    return f'{evidence} The job loads {source.path!s:.200}, which has LoRA for o_proj.'
