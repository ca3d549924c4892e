"""export-dtype: keep fp32 weights in fp32 when a model is exported or converted.

Upstream: `MegatronArguments._init_mixed_precision` turns `--fp16` on for a model in float32, as a default for training.
`--fp16` then replaces `--torch_dtype`. An export uses the same arguments.

Problem: `megatron export --torch_dtype float32` rounds the weights to float16, although the saved config says float32.
So do `swift export --to_mcore` and `--to_hf`, and the export of an fp32 checkpoint without that flag.

Fix: in an export of a float32 model, `--fp16` is off unless the command turns it on.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Arguments, Original, torch

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'

PATCH = Patch(
    group='results',
    fault='An export with `--torch_dtype float32`, or of a checkpoint in float32, rounds the weights to float16.',
    retire_when='ms-swift does not default to `--fp16` in an export.',
    changes_numbers='An export in float32 keeps its precision, and is twice as large.',
    fault_in={_ARGUMENTS: '_init_mixed_precision'},
)


@PATCH.wraps(f'{_ARGUMENTS}._init_mixed_precision')
def keep_float32(original: Original[None], self: Arguments) -> None:
    if _is_export(self) and self.torch_dtype == torch.float32 and self.fp16 is None:
        self.fp16 = False
    original(self)


def _is_export(args: Arguments) -> bool:
    """Return whether these are an export's arguments. Only `swift export` builds the base class directly."""
    class_names = [each.__name__ for each in type(args).__mro__]
    return 'MegatronExportArguments' in class_names or class_names[0] == 'MegatronArguments'


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`megatron export`, or `swift export --to_mcore` or `--to_hf`, in float32 and without `--fp16 false`',
        consequence='The weights are rounded to float16.',
        severity=Severity.MODERATE,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Without swift-guard, give `megatron export` the flag `--fp16 false`.',
        corrects='the precision of this export',
        also_in_exports=True,
    )
)
def float32_exported_as_float16(job: JobFacts) -> str | None:
    if job.is_export:
        # --fp16 has replaced `torch_dtype` in the export's own flags, but `model_info` still has the earlier value.
        is_rounded = job['fp16'] and 'torch_dtype=torch.float32' in str(job['model_info'])
        if not is_rounded:
            return None
        return 'The export of a float32 model ran with --fp16 true. This applies unless the command passed that flag.'

    # An export to safetensors usually has the training's args.json, so only its tensors can tell.
    if job.is_16_bit or job['torch_dtype'] != 'float32':
        return None
    export = job.outputs.model or job.outputs.adapter
    if export is None or export.step is not None:
        return None
    rounded = sum(header.dtype == 'F16' for header in export.tensors.values())
    if not rounded:
        return None
    return (
        f'The model was trained in float32, but {rounded:,} of the {len(export.tensors):,} tensors here are F16. This '
        "applies unless the export's command asked for float16."
    )
