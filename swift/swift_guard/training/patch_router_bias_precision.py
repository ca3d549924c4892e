"""router-bias-precision: keep the loaded bias of a MoE router in fp32, in a bf16 or fp16 job.

Upstream: a router's bias is an fp32 buffer, as it is in transformers. ms-swift loads the weights, and then `wrap_model`
casts the entire model to 16 bits. The router casts its bias back to fp32 before it first uses it.

Problem: the bias has been rounded by then. In bf16, a bias of 4 is rounded to a multiple of 0.03, which is as much as
30 updates. The model chooses other experts than the checkpoint does, and than the reference model in DPO, which is
not cast. Even a frozen router is saved with a changed bias.

Fix: put the fp32 values back after the cast.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.audit.unknown import Unknown
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult, events
from swift_guard.training import model_traits
from swift_guard.upstream import torch

PATCH = Patch(
    group='results',
    fault='A bf16 or fp16 job rounds the fp32 bias of each MoE router after loading it. So models such as DeepSeek-V3 '
    'and GLM-4.5 choose other experts than their checkpoint does.',
    retire_when="Megatron's cast to 16 bits leaves the routers' biases alone.",
    changes_numbers='The choice of experts in bf16 and fp16, in models whose routers have a bias.',
    fault_in={'swift.megatron.utils.megatron_lm_utils': 'wrap_model'},
)

_BIASES = ('expert_bias', 'expert_bias_vl')  # the second is for image tokens


@PATCH.acts(events.BUILD.during)
def keep_biases_in_fp32(build: events.Build) -> Iterator[None]:
    loaded = []
    for model in build.models:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name in _BIASES and buffer.dtype == torch.float32:
                    loaded.append((module, name, buffer.detach()))
    yield
    for module, name, values in loaded:
        buffer = getattr(module, name)
        if buffer.dtype != torch.float32:
            buffer.data = values.to(buffer.device)


_SAVED_BIASES = ('e_score_correction_bias', 'expert_bias', '.gate.bias')  # how checkpoints end the name of a bias


@lru_cache(maxsize=64)  # many runs share one base model, which can have hundreds of files
def _stored_dtypes(base: Path) -> set[str] | None:
    """Return the dtypes of the router biases in a model's folder, or None if its weights cannot be read."""
    try:
        tensors = SavedFolder(base).tensors
    except (Unknown, OSError):
        return None
    return {header.dtype for name, header in tensors.items() if name.endswith(_SAVED_BIASES)}


@PATCH.detects(
    WrongResult(
        topic=Topic.ROUTERS,
        when='bf16 or fp16, with a model whose routers have an fp32 bias, loaded from safetensors',
        consequence='The biases are rounded to 16 bits, so the model chooses other experts than its checkpoint does.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the precision of this job's router biases",
    )
)
def bias_rounded(job: JobFacts) -> str | None:
    # A Megatron checkpoint is loaded after the cast.
    if not job.is_16_bit or job['mcore_model'] or job.is_export or not model_traits.has_router_bias(job):
        return None
    if job.model.family == 'glm5_next':  # this model asks Megatron to keep its biases in fp32
        return None

    job_dtype = 'bf16' if job['bf16'] else 'fp16'
    evidence = f'The job loads routers with a bias from safetensors, and trains in {job_dtype}.'
    stored = _stored_dtypes(job.model.base.path) if job.model.base else None
    if not stored:
        return f'{evidence} This does not apply if the base model stores those biases in bf16.'
    if 'F32' not in stored:
        return None
    return f'{evidence} The base model stores those biases in fp32.'
