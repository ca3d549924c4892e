"""export-dtype: keep fp32 weights in fp32 when a model is exported or converted.

Upstream: `MegatronArguments._init_mixed_precision` turns `--fp16` on for a model in float32, as a default for training.
`--fp16` then replaces `--torch_dtype`. An export uses the same arguments.

Problem: `megatron export --torch_dtype float32` rounds the weights to float16, although the saved config says float32.
So do `swift export --to_mcore` and `--to_hf`, and the export of an fp32 checkpoint without that flag.

Fix: in an export of a float32 model, `--fp16` is off unless the command turns it on.
"""

from swift_guard.patching import Patch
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
