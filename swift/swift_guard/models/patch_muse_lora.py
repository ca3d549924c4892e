"""muse-lora: give the LoRA of Muse Glimmer's o_proj the same input as the layer itself.

Upstream: Muse Glimmer multiplies the attention's output by a gate before `linear_proj`. mcore-bridge does so in a
forward pre-hook of `linear_proj`. LoRA later wraps that layer, and the hook stays on the wrapped layer.

Problem: LoRA's matrices get the attention's output without the gate. In PEFT and in the merged model they get it with
the gate, so the saved model is not the one that was trained.

Fix: during the attention's forward pass, apply the gate in front of the wrapper, and not again inside it.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.models.evidence import jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Model, Original, T, Tensor

_ATTENTION = 'mcore_bridge.model.mm_gpts.muse_glimmer:MuseGlimmerSelfAttention'

PATCH = Patch(
    group='results',
    fault="The LoRA of Muse Glimmer's o_proj is trained on an input that lacks the attention's gate, so the saved "
    'adapter and the merged model are not the model that was trained.',
    retire_when='mcore-bridge applies the gate outside the layer that LoRA wraps.',
    changes_numbers="The LoRA of Muse Glimmer's o_proj gets the gated input, as it does in PEFT.",
    versions=MCORE_BRIDGE,
    fault_in={_ATTENTION: '__init__ _apply_attn_gate'},
    needs={_ATTENTION: '_attn_gate _apply_attn_gate'},
)


@PATCH.wraps(f'{_ATTENTION}.forward')
def gate_before_lora(original: Original[T], self: Any, *args: object, **kwargs: object) -> T:
    if not hasattr(self.linear_proj, 'base_layer'):
        return original(self, *args, **kwargs)

    def apply_gate_once(wrapper: Model, inputs: tuple[Tensor, ...]) -> object:
        gated_inputs = self._apply_attn_gate(wrapper, inputs)
        self._attn_gate = None  # the wrapped layer's own hook then does nothing
        return gated_inputs

    with self.linear_proj.register_forward_pre_hook(apply_gate_once):
        return original(self, *args, **kwargs)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Muse Glimmer with LoRA on `o_proj`',
        consequence="That LoRA is trained without the attention's gate, so the saved model is not the trained one.",
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's LoRA on o_proj",
    )
)
def lora_trained_without_gate(job: JobFacts) -> str | None:
    if job.is_export or not job.is_lora or not jobs.has_model(job, 'muse_glimmer'):
        return None
    adapter = job.outputs.adapter
    if adapter:
        if not any('.self_attn.o_proj.lora_' in name for name in adapter.tensor_names):
            return None
        return f'{adapter.path.name} is an adapter of Muse Glimmer with LoRA on o_proj.'
    if not jobs.targets_layer(job, 'linear_proj'):
        return None
    return "The job's LoRA targets include linear_proj, which is the o_proj of Muse Glimmer."
