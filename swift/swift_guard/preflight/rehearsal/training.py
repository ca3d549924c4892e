"""Train with an evaluation and a save, compare the replicas, and resume."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from swift_guard.cluster import identity
from swift_guard.log import spans
from swift_guard.preflight.checks import Check, attempted
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import watching
from swift_guard.preflight.rehearsal.miniature import SAVED_STEP, STEPS
from swift_guard.preflight.rehearsal.ranks import Ranks
from swift_guard.run import completion, resume
from swift_guard.upstream import Json, Pipeline, Tensor, Trainer, later_flag, mpu, torch

TOLERANCE = 1e-3
# Of the distance that the weights go after the save. Adam without its state is off by more than half of it.
MAX_DRIFT = 0.25


def _digests(trainer: Trainer) -> dict[str, str]:
    """By the checkpoint's name for each piece of a weight, which its replicas share."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import apply_factories

    metadata = {'dp_cp_group': mpu.get_data_parallel_group(with_context_parallel=True)}
    state = {
        str(index): model.sharded_state_dict(metadata=metadata) for index, model in enumerate(trainer.unwrapped_models)
    }
    apply_factories(state)
    pieces = (each for each in nested_values(state) if isinstance(each, ShardedTensor) and each.data is not None)
    # One stage's copy of the embedding may be updated on the host and another's on the device, which round differently.
    partly_offloaded = trainer.args.optimizer_cpu_offload and 0 < trainer.args.optimizer_offload_fraction < 1
    stage = mpu.get_pipeline_model_parallel_rank() if partly_offloaded else 'any'
    return {f'{each.key} {each.global_offset} {stage}': _digest(each.data) for each in pieces}


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(_on_the_host(tensor).numpy().tobytes()).hexdigest()[:12]


def _on_the_host(tensor: Tensor) -> Tensor:
    own = getattr(tensor, 'to_local', tensor.detach)()  # FSDP's are distributed tensors
    return own.detach().float().cpu().flatten()


def _trained_weights(trainer: Trainer) -> Tensor:
    weights = (each for model in trainer.wrapped_models for each in model.parameters() if each.requires_grad)
    return torch.cat([torch.zeros(0), *map(_on_the_host, weights)])


def _train(pipeline: Pipeline, folder: Path) -> Json:
    """The second time, it also measures how far it ends from where the first did."""
    first_time = folder / f'weights-{identity.rank()}.pt'

    def watch(trainer: Trainer, train: watching.Train) -> Json:
        before, logged = _trained_weights(trainer), train()
        after, drift = _trained_weights(trainer), 0.0
        if first_time.exists() and before.shape == after.shape:  # FSDP holds whole weights until its first step
            drift = float((after - torch.load(first_time)).norm() / (after - before).norm().clamp(min=1e-30))
        torch.save(after, first_time)
        digests = {} if later_flag(trainer.args, 'use_megatron_fsdp') else _digests(trainer)
        return {
            'rank': identity.rank(),
            'node': identity.node_name(),
            'logged': logged,
            'drift': drift,
            'digests': digests,
        }

    return watching.run(pipeline, watch)


def _holders(results: list[Json]) -> Json:
    """Piece -> digest -> ranks."""
    holders: Json = defaultdict(lambda: defaultdict(list))
    for result in results:
        for piece, digest in result['digests'].items():
            holders[piece][digest].append(result['rank'])
    return holders


def _judge_replicas(nodes: list[tuple[str, Json]]) -> Json:
    holders: Json = defaultdict(lambda: defaultdict(list))
    for node, pieces in nodes:
        for piece, digests in pieces.items():
            for digest, ranks in digests.items():
                holders[piece][digest] += [(node, rank) for rank in ranks]
    if not (apart := [piece for piece, digests in holders.items() if len(digests) > 1]):
        copied = sum(len(held) > 1 for digests in holders.values() for held in digests.values())
        detail = f'{copied:,} tensors are the same on every rank that holds them' if copied else 'no weight has a copy'
        return vars(Check('replicas', 'ok', detail))
    sides = [
        f'ranks {spans(rank for _, rank in held)} on {", ".join(list(dict.fromkeys(node for node, _ in held))[:4])}'
        for held in sorted(holders[apart[0]].values(), key=len)[:3]
    ]
    names = list(dict.fromkeys(piece.split()[0] for piece in apart))
    others = f'. So do {len(names) - 1} more weights' if names[1:] else ''
    return vars(Check('replicas', 'fault', f'{names[0]} differs between {" and ".join(sides)}{others}'))


def _finite(name: str, losses: list[float], count: int) -> Check:
    healthy = len(losses) == count and all(map(math.isfinite, losses))
    return Check(name, 'ok' if healthy else 'fault', f'loss {", ".join(f"{loss:.3f}" for loss in losses) or "missing"}')


def _difference(got: float, wanted: float) -> float:
    if math.isfinite(got + wanted):
        return abs(got - wanted) / max(abs(wanted), 1e-12)
    return 0 if math.isfinite(got) == math.isfinite(wanted) else math.inf  # fp16 skips a step that overflows


def _resume(job: Job, ranks: Ranks, checkpoint: Path, unbroken: list[Json], rounding: float) -> Check:
    flags = {**ranks.of_node_0(partial(resume.loading_flags, checkpoint)), 'save_steps': STEPS, 'eval_steps': STEPS}
    again = job.changed(**flags, output_dir=str(checkpoint.parents[1] / 'resumed'))
    results = ranks.run(again, partial(_train, folder=ranks.sandbox.folder))
    drift = ranks.decide(max(result['drift'] for result in results), max)
    # Without the optimizer's state, or with kernels that do not repeat, only the first loss can.
    steps, names = (1, ['loss']) if job['no_save_optim'] or rounding else (STEPS, ['loss', 'grad_norm'])
    series = [(watching.series(results[0]['logged'], name), watching.series(unbroken, name)) for name in names]
    pairs = [pair for got, wanted in series for pair in zip(got[:steps], wanted[SAVED_STEP:], strict=False)]
    difference, tolerance = max((_difference(*pair) for pair in pairs), default=math.inf), TOLERANCE + rounding
    if difference > tolerance:
        detail = f"it should repeat the unbroken run's {' and '.join(names)} within {tolerance:.0e}"
        return Check('resume', 'fault', f'{detail}, and is off by {difference:.0e}')
    if job['no_save_optim']:
        return Check('resume', 'warning', 'the weights load, but --no_save_optim true leaves no exact way on')
    if not drift <= MAX_DRIFT:
        return Check('resume', 'fault', f"its weights end {drift:.0%} of their way from the unbroken run's")
    return Check('resume', 'ok', f'it repeats the unbroken run (largest difference {difference:.0e})')


def _flaw_of_the_merged_copy(checkpoint: Path) -> str | None:
    merged = Path(f'{checkpoint}-merged')
    return completion.flaw(merged, completion.SAFETENSORS) if any(merged.glob('*.safetensors')) else 'it has no weights'


def checks(job: Job, ranks: Ranks, folder: Path, rounding: float = 0) -> Iterator[Check]:
    """`rounding` is how far two runs of one step may differ. A failure in training is raised."""
    results = ranks.run(job.changed(output_dir=str(folder / 'run')), partial(_train, folder=ranks.sandbox.folder))
    logged, checkpoint = results[0]['logged'], folder / f'run/checkpoint-{SAVED_STEP}'
    yield _finite('train', watching.series(logged, 'loss'), STEPS)
    yield _finite('evaluate', watching.series(logged, 'eval_loss'), STEPS // SAVED_STEP)
    if job.world_size > 1 and not job['use_megatron_fsdp']:
        yield Check(**ranks.decide([results[0]['node'], _holders(results)], _judge_replicas))
    only_merged = job['tuner_type'] == 'lora_llm' and job['save_safetensors'] and job['no_save_optim']
    flaw = ranks.of_node_0(partial(_flaw_of_the_merged_copy if only_merged else completion.flaw_as_a_whole, checkpoint))
    yield Check('save', 'fault' if flaw else 'ok', flaw or f'{checkpoint.name} is whole')
    if only_merged:
        yield Check('resume', 'warning', 'not tried: with --no_save_optim true, lora_llm saves only merged weights')
    elif not flaw:
        yield from attempted('resume', lambda: [_resume(job, ranks, checkpoint, logged, rounding)])
