"""export-mtp: keep the trained multi-token prediction (MTP) layers in `megatron export`.

Upstream: `MegatronExportArguments._init_megatron_args` restores some flags from the checkpoint's args.json, but not
`--mtp_num_layers`.

Problem: unless the user repeats that flag, the model is built without MTP layers. The export lacks their trained
weights, and there is no warning.

Fix: if the command does not set `--mtp_num_layers`, take the MTP flags from the checkpoint's args.json.
"""

from pathlib import Path

from swift_guard.files import read_json
from swift_guard.patching import Patch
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
