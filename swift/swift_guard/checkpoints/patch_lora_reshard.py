import re

from swift_guard import SwiftGuardError
from swift_guard.patching import MCORE_BRIDGE, Overlay, Patch, swapped
from swift_guard.upstream import (
    Arguments,
    Json,
    Model,
    Optimizer,
    Original,
    ProcessGroup,
    T,
    Tensor,
    dist,
    mpu,
    swift,
    torch,
)

_MODULE = 'swift.megatron.utils.megatron_lm_utils'
PATCH = Patch(
    group='results',
    fault="An mcore adapter holds the MLP's LoRA as each tensor-parallel rank's gate and up rows in turn. Loading it "
    'with another TP size, as `megatron export` usually does, mixes them up in silence.',
    retire_when='mcore-bridge saves these rows in one order, and says so in the checkpoint.',
    stops_job="An adapter's optimizer state was saved with another tensor-parallel size.",
    changes_numbers='An adapter that is loaded with another tensor-parallel size.',
    versions=MCORE_BRIDGE,
    fault_in={'mcore_bridge.tuners.lora:LoraParallelLinear': 'sharded_state_dict'},
    swaps={_MODULE: 'dist_checkpointing'},
)
_GATE_AND_UP = re.compile(r'(?!.*(visual|\.experts)\.).*\.linear_fc1\.lora_B\.\w+\.weight')  # TP splits neither


def _own_rows(loaded: Tensor, saved_ranks: int, group: ProcessGroup) -> Tensor:
    parts = [torch.empty_like(loaded) for _ in range(group.size())]
    dist.all_gather(parts, loaded.detach().contiguous(), group=group)
    gate_and_up = torch.cat(parts).unflatten(0, (saved_ranks, 2, -1)).transpose(0, 1).flatten(1, 2)
    return gate_and_up.chunk(group.size(), dim=1)[group.rank()].flatten(0, 1)


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def sort_the_rows(
    original: Original[T],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    *others: object,
    **kwargs: object,
) -> T:
    """On loading, so that checkpoints stay as stock writes them."""
    reader = swift.megatron.utils.megatron_lm_utils.dist_checkpointing

    def load(*load_args: object, **load_kwargs: object) -> Json:
        state, group = reader.load(*load_args, **load_kwargs), mpu.get_tensor_model_parallel_group()
        saved_ranks = state['args'].tensor_model_parallel_size
        chunks = (value for key, value in state.items() if re.fullmatch(r'model\d*', key))
        found = [(weights, name) for weights in chunks for name in sorted(filter(_GATE_AND_UP.fullmatch, weights))]
        if not found or saved_ranks == group.size() or not ddp_models[0].config.gated_linear_unit:
            return state
        if optimizer is not None and not args.finetune and not args.no_load_optim:
            raise SwiftGuardError(
                f"This adapter's optimizer state fits only --tensor_model_parallel_size {saved_ranks}. Go back to "
                'that, or add --no_load_optim true.'
            )
        for weights, name in found:
            weights[name] = _own_rows(weights[name], saved_ranks, group)
        return state

    with swapped(swift.megatron.utils.megatron_lm_utils, dist_checkpointing=Overlay(reader, load=load)):
        return original(args, ddp_models, optimizer, *others, **kwargs)
