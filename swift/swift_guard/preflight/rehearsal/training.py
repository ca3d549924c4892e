"""Train the small job with an evaluation and a save, compare the replicas of each weight, and resume from the save.

These are the checks `train`, `evaluate`, `replicas`, `save` and `resume`. Start reading at `run_checks`.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from swift_guard.cluster import identity
from swift_guard.log import spans
from swift_guard.preflight.checks import Check, with_errors_as_faults
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import gradients, trainer_hooks
from swift_guard.preflight.rehearsal.ranks import LocalRanks
from swift_guard.preflight.rehearsal.small_job import SAVED_STEP, STEPS
from swift_guard.preflight.rehearsal.trainer_hooks import TrainFunction, metric_values
from swift_guard.run import completion, resume
from swift_guard.upstream import Json, Pipeline, Tensor, Trainer, mpu, torch

# The relative difference that is allowed between the metrics of the resumed run and of the uninterrupted run.
METRIC_TOLERANCE = 1e-3
# The same for the final weights, as a fraction of the update since the save. If Adam has lost its state, the difference
# is more than half of the update.
MAX_WEIGHT_DRIFT = 0.25


class _RankResult(NamedTuple):
    """What one rank reports after training."""

    rank: int
    node: str
    logged_metrics: list[Json]
    weight_drift: float  # 0 in the first run. See `_train`
    digests: dict[str, str]  # for each shard of a weight that the rank holds


def run_checks(job: Job, ranks: LocalRanks, folder: Path, rounding: float = 0) -> Iterator[Check]:
    """Train in `folder`, and yield the result of each check. Raise if the training itself fails.

    `rounding` is the relative difference that two runs of one step may have. It is 0 for deterministic kernels.
    """
    first_job = job.changed(output_dir=str(folder / 'run'))
    results = ranks.run(first_job, partial(_train, weights_folder=ranks.sandbox.folder))
    logged_metrics = results[0].logged_metrics
    yield _check_losses('train', metric_values(logged_metrics, 'loss'), expected_count=STEPS)
    yield _check_losses('evaluate', metric_values(logged_metrics, 'eval_loss'), expected_count=STEPS // SAVED_STEP)

    if job.world_size > 1 and not job['use_megatron_fsdp']:
        node_report = [results[0].node, _ranks_by_shard_and_digest(results)]
        yield Check(**ranks.decide(node_report, _check_replicas))

    checkpoint = completion.folder_of(folder / 'run', SAVED_STEP)
    saves_only_merged = job['tuner_type'] == 'lora_llm' and job['save_safetensors'] and job['no_save_optim']
    find_problem = _merged_checkpoint_problem if saves_only_merged else completion.why_not_resumable
    problem = ranks.from_node_0(partial(find_problem, checkpoint))
    if problem:
        yield Check('save', 'fault', f'{checkpoint.name} is not complete: {problem}.')
    else:
        yield Check('save', 'ok', f'{checkpoint.name} is complete.')

    if saves_only_merged:
        yield Check(
            'resume',
            'warning',
            'A resume was not tried, because `--tuner_type lora_llm` with `--no_save_optim true` saves only the merged '
            'weights.',
        )
    elif not problem:
        yield from with_errors_as_faults(
            'resume', lambda: [_check_resume(job, ranks, checkpoint, logged_metrics, rounding)]
        )


def _train(pipeline: Pipeline, weights_folder: Path) -> _RankResult:
    """Train on this rank, and store its final weights in `weights_folder`.

    The resumed run finds the first run's weights there. It reports its distance from them as `weight_drift`, as a
    fraction of the distance that its own weights have moved.
    """
    weights_file = weights_folder / f'weights-{identity.rank()}.pt'

    def train_and_inspect(trainer: Trainer, train: TrainFunction) -> _RankResult:
        """Train, and compare the weights before and after."""
        initial_weights = _trainable_weights(trainer)
        logged_metrics = train()
        final_weights = _trainable_weights(trainer)

        weight_drift = 0.0
        # The shapes differ under FSDP, which holds complete weights until its first step.
        if weights_file.exists() and initial_weights.shape == final_weights.shape:
            distance = (final_weights - torch.load(weights_file)).norm()
            update_size = (final_weights - initial_weights).norm().clamp(min=1e-30)
            weight_drift = float(distance / update_size)
        torch.save(final_weights, weights_file)

        digests = {} if gradients.uses_fsdp(trainer) else _shard_digests(trainer)
        return _RankResult(identity.rank(), identity.node_name(), logged_metrics, weight_drift, digests)

    return trainer_hooks.run_pipeline(pipeline, train_and_inspect)


def _local_values_on_host(tensor: Tensor) -> Tensor:
    """Return this rank's values of a tensor, flattened, in fp32 on the CPU."""
    if hasattr(tensor, 'to_local'):  # FSDP's weights are distributed tensors
        tensor = tensor.to_local()
    return tensor.detach().float().cpu().flatten()


def _trainable_weights(trainer: Trainer) -> Tensor:
    """Return all trainable weights of this rank as one vector."""
    weights = [torch.zeros(0)]  # a pipeline stage may have no trainable weight
    for model in trainer.wrapped_models:
        weights += [_local_values_on_host(parameter) for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat(weights)


def _shard_digests(trainer: Trainer) -> dict[str, str]:
    """Return a digest of each weight shard on this rank.

    A shard is named by its key and its offset in a Megatron checkpoint, so all replicas of a shard have the same name.
    """
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import apply_factories

    metadata = {'dp_cp_group': mpu.get_data_parallel_group(with_context_parallel=True)}
    state = {}
    for index, model in enumerate(trainer.unwrapped_models):
        state[str(index)] = model.sharded_state_dict(metadata=metadata)
    apply_factories(state)

    # With partial offload, one stage may update its copy of the embedding on the host and another on the device. The
    # two round differently, so replicas are then compared only within a stage.
    partly_offloaded = trainer.args.optimizer_cpu_offload and 0 < trainer.args.optimizer_offload_fraction < 1
    stage = mpu.get_pipeline_model_parallel_rank() if partly_offloaded else 'any'

    digests = {}
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor) and shard.data is not None:
            shard_bytes = _local_values_on_host(shard.data).numpy().tobytes()
            digests[f'{shard.key} {shard.global_offset} {stage}'] = hashlib.sha256(shard_bytes).hexdigest()[:12]
    return digests


def _check_losses(check_name: str, losses: list[float], expected_count: int) -> Check:
    """Check that `expected_count` losses were logged, and that all of them are finite."""
    shown_losses = ', '.join(f'{loss:.3f}' for loss in losses) or 'none'
    if len(losses) == expected_count and all(math.isfinite(loss) for loss in losses):
        return Check(check_name, 'ok', f'The losses are {shown_losses}.')
    return Check(check_name, 'fault', f'Expected {expected_count} finite losses, but got {shown_losses}.')


def _ranks_by_shard_and_digest(results: list[_RankResult]) -> Json:
    """Return `{shard: {digest: ranks}}` for the ranks of one node."""
    ranks: Json = defaultdict(lambda: defaultdict(list))
    for result in results:
        for shard, digest in result.digests.items():
            ranks[shard][digest].append(result.rank)
    return ranks


class _Replica(NamedTuple):
    node: str
    rank: int


def _check_replicas(node_reports: list[tuple[str, Json]]) -> Json:
    """Check that all replicas of each shard have the same bits, and return the Check as JSON.

    Each node's report is its name and the result of `_ranks_by_shard_and_digest`.
    """
    replicas: dict[str, dict[str, list[_Replica]]] = defaultdict(lambda: defaultdict(list))
    for node, shards in node_reports:
        for shard, ranks_by_digest in shards.items():
            for digest, ranks in ranks_by_digest.items():
                replicas[shard][digest] += [_Replica(node, rank) for rank in ranks]

    diverged_shards = [shard for shard, by_digest in replicas.items() if len(by_digest) > 1]
    if diverged_shards:
        return vars(Check('replicas', 'fault', _describe_divergence(diverged_shards, replicas[diverged_shards[0]])))

    replicated_count = 0
    for by_digest in replicas.values():
        (holders,) = by_digest.values()
        if len(holders) > 1:
            replicated_count += 1
    if not replicated_count:
        return vars(Check('replicas', 'ok', 'No weight is held by more than one rank.'))
    return vars(Check('replicas', 'ok', f'{replicated_count:,} tensors are identical on every rank that holds them.'))


def _describe_divergence(diverged_shards: list[str], first_shard_replicas: dict[str, list[_Replica]]) -> str:
    """Name the first weight that has diverged, and up to three groups of ranks that disagree about it."""
    groups = []
    for group in sorted(first_shard_replicas.values(), key=len)[:3]:  # the smallest group is the most suspicious
        nodes = list(dict.fromkeys(replica.node for replica in group))
        groups.append(f'ranks {spans(replica.rank for replica in group)} on {", ".join(nodes[:4])}')

    weights = list(dict.fromkeys(shard.split()[0] for shard in diverged_shards))
    message = f'{weights[0]} differs between {" and ".join(groups)}, although all its copies must be identical.'
    if len(weights) > 1:
        message += f' The copies of {len(weights) - 1} more weights differ too.'
    return f'{message} Do not train with these flags on these ranks.'


def _merged_checkpoint_problem(checkpoint: Path) -> str | None:
    """Return what is wrong with the merged copy of a LoRA checkpoint, or None if it is complete."""
    merged = Path(f'{checkpoint}-merged')
    if not any(merged.glob('*.safetensors')):
        return 'its merged copy has no weights'
    return completion.why_not_loadable(merged, completion.SAFETENSORS)


def _check_resume(
    job: Job, ranks: LocalRanks, checkpoint: Path, uninterrupted_metrics: list[Json], rounding: float
) -> Check:
    """Resume from the checkpoint, and check that the remaining steps repeat those of the uninterrupted run."""
    loading_flags = ranks.from_node_0(partial(resume.loading_flags, checkpoint))
    resumed_job = job.changed(**loading_flags).changed(
        save_steps=STEPS, eval_steps=STEPS, output_dir=str(checkpoint.parents[1] / 'resumed')
    )
    results = ranks.run(resumed_job, partial(_train, weights_folder=ranks.sandbox.folder))
    weight_drift = ranks.decide(max(result.weight_drift for result in results), max)

    if job['no_save_optim'] or rounding:
        # Without the optimizer's state, or with kernels that are not deterministic, only the first loss repeats.
        metric_names = ['loss']
        compared_steps = 1
    else:
        metric_names = ['loss', 'grad_norm']
        compared_steps = STEPS

    differences = []
    for name in metric_names:
        resumed_values = metric_values(results[0].logged_metrics, name)[:compared_steps]
        expected_values = metric_values(uninterrupted_metrics, name)[SAVED_STEP:]
        for actual, expected in zip(resumed_values, expected_values, strict=False):
            differences.append(_relative_difference(actual, expected))
    difference = max(differences, default=math.inf)
    tolerance = METRIC_TOLERANCE + rounding

    if difference > tolerance:
        other_cause = ''
        if job['lazy_tokenize']:
            other_cause = ' Samples that fail to encode may also have been replaced by other samples than before.'
        return Check(
            'resume',
            'fault',
            f"After resuming, the {' or '.join(metric_names)} differs from an uninterrupted run's value by "
            f'{difference:.0e} (relative, limit {tolerance:.0e}). The weights or the position in the data may not have '
            f'been restored.{other_cause}',
        )
    if job['no_save_optim']:
        return Check(
            'resume',
            'warning',
            'The saved weights load correctly. A resume will not be exact, because `--no_save_optim true` does not '
            'save the optimizer.',
        )
    if not weight_drift <= MAX_WEIGHT_DRIFT:  # written in this way so that NaN fails too
        return Check(
            'resume',
            'fault',
            f"After resuming, the weights differ from an uninterrupted run's weights by {weight_drift:.0%} of the "
            f'update (limit {MAX_WEIGHT_DRIFT:.0%}). The optimizer state may not have been restored.',
        )
    return Check(
        'resume', 'ok', f'The resumed run repeats the uninterrupted run (largest difference {difference:.0e}).'
    )


def _relative_difference(actual: float, expected: float) -> float:
    """Return the relative difference of two metrics. Two values that are both not finite count as equal."""
    if math.isfinite(actual + expected):
        return abs(actual - expected) / max(abs(expected), 1e-12)
    # In fp16, both runs may skip a step that overflows.
    if math.isfinite(actual) == math.isfinite(expected):
        return 0
    return math.inf
