"""export-mtp: keep the trained multi-token prediction (MTP) layers in `megatron export`.

Upstream: `MegatronExportArguments._init_megatron_args` restores some flags from the checkpoint's args.json, but not
`--mtp_num_layers`.

Problem: unless the user repeats that flag, the model is built without MTP layers. The export lacks their trained
weights, and there is no warning.

Fix: if the command does not set `--mtp_num_layers`, take the MTP flags from the checkpoint's args.json.
"""

import re
from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.files import read_json
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    group='results',
    fault='`megatron export` drops trained MTP weights unless `--mtp_num_layers` is given again.',
    report='https://github.com/modelscope/ms-swift/issues/9504',
    retire_when='ms-swift restores the MTP flags from args.json.',
    changes_numbers='An export keeps the trained MTP weights.',
)


@PATCH.wraps('swift.megatron.arguments.export_args:MegatronExportArguments._init_megatron_args')
def restore_mtp_flags(original: Original[None], self: Arguments) -> None:
    if self.mtp_num_layers is None:
        args_file = _find_args_file(self)
        if args_file:
            training_flags = read_json(args_file) or {}
            self.mtp_num_layers = training_flags.get('mtp_num_layers')
            self.mtp_shared_weights = training_flags.get('mtp_shared_weights', False)
    original(self)


def _find_args_file(args: Arguments) -> Path | None:
    """Return the args.json of the training that is being exported, or None if there is none."""
    # Upstream's ckpt_dir comes last, because it prefers --model, which may be only the base model.
    for folder in [args.mcore_adapter, *args.adapters, args.mcore_model, args.ckpt_dir]:
        if folder and Path(folder, 'args.json').is_file():
            return Path(folder, 'args.json')
    return None


# The names of MTP tensors begin with `mtp`. In DeepSeek and GLM they continue the layers, and only they have `eh_proj`.
_MTP_TENSOR = re.compile(r'(^|\.)(mtp|eh_proj)[._]')


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`megatron export` without `--mtp_num_layers`, of a checkpoint with MTP layers',
        consequence='The trained MTP weights are left out, so the export cannot use them for speculative decoding.',
        severity=Severity.MODERATE,
        remedy=Remedy.EXPORT_AGAIN,
        advice="Without swift-guard, give `megatron export` the training's `--mtp_num_layers`. With "
        "`--save_missing_weights true`, the export has the base model's MTP weights instead, which an audit cannot "
        'tell from the trained ones. `swift export --merge_lora true` drops the MTP weights with the patch too.',
        corrects='the MTP weights of this export',
        also_in_exports=True,
    )
)
def mtp_weights_not_exported(job: JobFacts) -> str | None:
    if job.is_export and job['mtp_num_layers'] is None:
        return _trained_mtp_layers_of_source(job)

    # An export to safetensors usually has the training's args.json, so only its tensors can tell.
    if not job['mtp_num_layers']:
        return None
    export = job.outputs.model
    if export is None or export.step is not None or any(map(_MTP_TENSOR.search, export.tensor_names)):
        return None
    return (
        f'The model was trained with --mtp_num_layers {job["mtp_num_layers"]!s:.20}, but none of the '
        f'{len(export.tensor_names):,} tensors here belongs to an MTP layer.'
    )


def _trained_mtp_layers_of_source(job: JobFacts) -> str | None:
    """Return the evidence for an export that has its own flags, if the checkpoint that they name has MTP layers."""
    for flag in ('mcore_adapter', 'adapters', 'mcore_model', 'ckpt_dir'):
        source = job.folder_in(flag)
        if source is None or not source.flags:
            continue
        layers = source.flags.get('mtp_num_layers')
        if not layers:
            return None
        return f'The export has no --mtp_num_layers, but its checkpoint was trained with {layers!s:.20}.'
    return None
