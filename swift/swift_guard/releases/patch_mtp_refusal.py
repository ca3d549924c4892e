"""Refuse MTP under context parallelism where mcore-bridge 1.8 trains it wrongly.

The bridge's new MTP layer shifts the rotary table and a vision model's embeddings within each rank's shard, so the
tokens at a cut get the wrong position or no gradient. The MTP gradients are about 30% off, and the loss looks healthy.
`mtp-context-parallel` fixes that for the older layer only. We stop such a job before it loads its weights.
"""

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Original, Trainer

PATCH = Patch(
    group='results',
    fault='With mcore-bridge 1.8, `--mtp_num_layers` under context parallelism gives wrong MTP gradients for padded '
    'batches and vision models. This patch refuses such a job.',
    retire_when='mcore-bridge shifts positions and embeddings across the shards.',
    stops_job='MTP would be trained wrongly under context parallelism.',
    versions=Versions('mcore-bridge', '1.8'),
    fault_in={'mcore_bridge.model.mtp:MultiTokenPredictionLayer': '_shift_rope _get_embeddings'},
)
# Earlier releases also weigh the MTP loss by each shard's own tokens, which is wrong for every model.
_COUNTS_ALL_SHARDS = Versions('megatron-core', '0.21')


@PATCH.wraps(f'{TRAINER}.prepare_model')
def refuse(original: Original[None], self: Trainer) -> None:
    args = self.args
    trains_correctly = args.padding_free and not args.is_multimodal and _COUNTS_ALL_SHARDS.match()
    if args.mtp_num_layers and args.context_parallel_size > 1 and not trains_correctly:
        raise SwiftGuardError(
            f'With this mcore-bridge, --mtp_num_layers {args.mtp_num_layers} and --context_parallel_size '
            f'{args.context_parallel_size} would give this job wrong MTP gradients. Leave out one of the two flags, '
            "or run `pip install 'mcore-bridge==1.6.5' 'megatron-core<0.20'`."
        )
    original(self)
