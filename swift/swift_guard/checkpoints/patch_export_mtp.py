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
        # Upstream's ckpt_dir prefers --model, which may be only the base.
        folders = filter(None, (self.mcore_adapter, *self.adapters, self.mcore_model, self.ckpt_dir))
        if found := next(filter(Path.is_file, (Path(folder, 'args.json') for folder in folders)), None):
            trained_with = read_json(found) or {}
            self.mtp_num_layers = trained_with.get('mtp_num_layers')
            self.mtp_shared_weights = trained_with.get('mtp_shared_weights', False)
    original(self)
