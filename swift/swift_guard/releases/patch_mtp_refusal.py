"""mtp-refusal: refuse multi-token prediction (MTP) under context parallelism where its gradients would be wrong.

Upstream: in mcore-bridge 1.8's new `MultiTokenPredictionLayer`, `_shift_rope` and `_get_embeddings` shift the rotary
table and a vision model's embeddings. They shift only within each context-parallel rank's part of the sequence.

Problem: the tokens at the edge of a part get the wrong position or no gradient. The MTP gradients are about 30% off,
while the loss looks normal. The patch `mtp-context-parallel` fixes this only for the layer of earlier releases.

Fix: stop such a job before it loads its weights.
"""

from swift_guard import SwiftGuardError
from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.upstream import TRAINER, Arguments, Original, Trainer

PATCH = Patch(
    group='results',
    fault='With mcore-bridge 1.8, `--mtp_num_layers` under context parallelism gives wrong MTP gradients for padded '
    'batches and vision models. This patch refuses such a job.',
    retire_when='mcore-bridge shifts positions and embeddings across context-parallel ranks.',
    stops_job='Multi-token prediction (MTP) would get wrong gradients under context parallelism.',
    versions=Versions('mcore-bridge', '1.8'),
    fault_in={'mcore_bridge.model.mtp:MultiTokenPredictionLayer': '_shift_rope _get_embeddings'},
)

# Earlier releases of megatron-core also weight the MTP loss by each rank's own token count, and not by the count over
# all context-parallel ranks. That is wrong for every model.
_COUNTS_TOKENS_OF_ALL_RANKS = Versions('megatron-core', '0.21')


@PATCH.wraps(f'{TRAINER}.prepare_model')
def refuse_wrong_mtp_gradients(original: Original[None], self: Trainer) -> None:
    """Raise before the model is built if the job's MTP gradients would be wrong."""
    args = self.args
    if args.mtp_num_layers and args.context_parallel_size > 1 and not _mtp_is_correct_across_ranks(args):
        raise SwiftGuardError(
            f'With the installed mcore-bridge, --mtp_num_layers {args.mtp_num_layers} and --context_parallel_size '
            f'{args.context_parallel_size} would give this job wrong MTP gradients. Leave out one of the two flags, '
            "or run `pip install 'mcore-bridge==1.6.5' 'megatron-core<0.20'`."
        )
    original(self)


def _mtp_is_correct_across_ranks(args: Arguments) -> bool:
    """Return whether MTP gradients are correct under context parallelism.

    That needs packed batches, a text-only model and megatron-core 0.21 or newer.
    """
    return args.padding_free and not args.is_multimodal and _COUNTS_TOKENS_OF_ALL_RANKS.match()


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--mtp_num_layers` with CP, and with `--padding_free false`, a multimodal model or a megatron-core '
        'before 0.21',
        consequence="The MTP gradients are wrong, because the tokens at a shard's boundary get the wrong position or "
        'no gradient, or because the loss is weighted per shard.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The patch refuses such a job. Leave out one of the two flags, or run '
        "`pip install 'mcore-bridge==1.6.5' 'megatron-core<0.20'`.",
        corrects="this job's MTP gradients, by refusing the job",
    )
)
def mtp_shifted_within_shards(job: JobFacts) -> str | None:
    if not job['mtp_num_layers'] or job.cp == 1 or job.is_export or job['mtp_loss_scaling_factor'] == 0:
        return None
    # The other trainers give the model no labels, so it computes no MTP loss.
    if job['task_type'] != 'causal_lm' or job['rlhf_type'] not in (None, 'dpo', 'kto'):
        return None

    evidence = f'The job has an MTP loss, with CP {job.cp}'
    if not job['padding_free']:
        return f'{evidence} and padded batches.'
    if job.model.is_multimodal:
        return f'{evidence} and a multimodal model.'
    if job.releases.within(Versions('megatron-core', below=_COUNTS_TOKENS_OF_ALL_RANKS.first)):
        return f'{evidence} and a megatron-core before {_COUNTS_TOKENS_OF_ALL_RANKS.first}.'
    return None
