"""Load and save the model as the user's job does, without changing a weight, and compare the result with the start.

The compared step runs in fp32, and reads and writes safetensors. So it cannot show what 16 bits do to a tensor that
must stay in fp32, or what is lost on the way to and from Megatron's own format. Start reading at `plan`.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from swift_guard.preflight import processes
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import comparison, trainer_hooks
from swift_guard.preflight.rehearsal.ranks import LocalRanks
from swift_guard.preflight.rehearsal.trainer_hooks import TrainFunction
from swift_guard.preflight.rehearsal.transformers_check import compared_job, findings, megatron_step, reference_model
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.run import completion
from swift_guard.upstream import Config, Json, Pipeline, Tensors, Trainer, torch

# Both are relative. A weight can be rounded twice: when it is loaded, and when an adapter is merged into it.
_FP32_TOLERANCE = 1e-6
_16_BIT_TOLERANCE = 2 * comparison.BF16_ROUNDING

_PRECISION_FLAGS = ('torch_dtype', 'bf16', 'fp16')
_MODEL_FLAGS = ('model', 'model_type', 'template', 'torch_dtype')
# An export does not read these from the checkpoint, so the user has to repeat them too.
_EXPORT_FLAGS = ('use_hf', 'check_model', 'save_missing_weights', 'linear_decoupled_in_proj')
# The shrunken Omni model has no speech generator. Megatron only copies its tensors, so one tensor can stand for them.
_SPEECH_TENSOR = 'talker.stand_in.weight'


@dataclass
class RoundTrip:
    """The ways in which the user's job loads and saves its model."""

    precision: Json  # the job's own values of `_PRECISION_FLAGS`
    from_mcore: bool  # the job starts from --mcore_model, which `megatron export --to_mcore` has made
    to_mcore: bool  # the job saves no safetensors, so `megatron export --to_hf` has to make them

    @property
    def is_fp32(self) -> bool:
        # ms-swift trains a model of float32 in fp16, unless --fp16 is false.
        flags = self.precision
        return flags['torch_dtype'] == 'float32' and flags['fp16'] is False and not flags['bf16']

    def __str__(self) -> str:
        stages = ['a load and a save in fp32' if self.is_fp32 else 'a load and a save in 16 bits']
        if self.from_mcore:
            stages = ['`megatron export --to_mcore`', f'{stages[0]} with --mcore_model']
        if self.to_mcore:
            stages.append('`megatron export --to_hf`')
        return ', then '.join(stages)


def plan(job: Job, *, starts_from_mcore: bool, has_router_biases: bool) -> RoundTrip | None:
    """Return the small job's round trip, or None if it could show nothing that the compared step has not shown."""
    precision = {name: job[name] for name in _PRECISION_FLAGS}
    trip = RoundTrip(precision, from_mcore=starts_from_mcore, to_mcore=not job['save_safetensors'])
    if trip.from_mcore or trip.to_mcore or (has_router_biases and not trip.is_fp32):
        return trip
    return None


def find_faults(trip: RoundTrip, step_job: Job, folder: Path, sandbox: Sandbox) -> list[str]:
    """Make the round trip in `folder`, on one rank. It starts from the model and the adapter of the compared step."""
    start_model = Path(step_job['model'])
    start_adapter = Path(step_job['adapters'][0]) if step_job['adapters'] else None
    processes.call_in_fork(partial(_add_speech_tensor, start_model), sandbox.log)
    saved_model = _load_and_save(trip, step_job, folder, LocalRanks(sandbox))
    return processes.call_in_fork(partial(_compare, trip, start_model, start_adapter, saved_model), sandbox.log)


def _add_speech_tensor(model_folder: Path) -> None:
    """Add `_SPEECH_TENSOR` to the checkpoint, if it is that of an Omni model."""
    from safetensors.torch import save_file

    if hasattr(reference_model.read_config(model_folder), 'thinker_config'):
        tensors = {name: tensor.clone() for name, tensor in reference_model.read_tensors(model_folder).items()}
        save_file({**tensors, _SPEECH_TENSOR: torch.ones(1)}, model_folder / 'model.safetensors', {'format': 'pt'})


def _load_and_save(trip: RoundTrip, step_job: Job, folder: Path, ranks: LocalRanks) -> Path:
    """Run the stages of the round trip, and return the folder of the safetensors that the last stage has saved."""
    job = compared_job.without_update(step_job).changed(**trip.precision, output_dir=str(folder / 'run'))
    export_flags = {name: job[name] for name in _EXPORT_FLAGS if name in job.flags}
    if trip.from_mcore:
        mcore_model = str(folder / 'mcore')
        model_flags = {name: job[name] for name in _MODEL_FLAGS}
        ranks.export({**export_flags, **model_flags, 'to_mcore': True, 'output_dir': mcore_model})
        job = job.changed(mcore_model=mcore_model)

    is_full = job['tuner_type'] == 'full'
    checkpoint = completion.folder_of(folder / 'run', 1)
    if not trip.to_mcore:
        ranks.run(job, _train)
        return checkpoint if is_full else Path(f'{checkpoint}-merged')

    ranks.run(job.changed(save_safetensors=False, merge_lora=None), _train)
    exported = folder / 'exported'
    source_flag = 'mcore_model' if is_full else 'mcore_adapter'
    ranks.export({**export_flags, source_flag: str(checkpoint), 'to_hf': True, 'output_dir': str(exported)})
    return exported


def _train(pipeline: Pipeline) -> None:
    """Run the job's one step and its save on this rank."""
    # The sandbox has read the config from another copy of the model. A save takes files from the config's folder.
    pipeline.template.config.name_or_path = pipeline.args.model_dir

    def train_with_still_biases(trainer: Trainer, train: TrainFunction) -> None:
        megatron_step.stop_intended_bias_updates(trainer)
        trainer_hooks.limit_loss_scale(trainer)
        train()

    trainer_hooks.run_pipeline(pipeline, train_with_still_biases)


def _compare(trip: RoundTrip, start_model: Path, start_adapter: Path | None, saved_model: Path) -> list[str]:
    """Return a fault if transformers loads another model from `saved_model` than the one that the trip started from."""
    config = reference_model.read_config(saved_model)
    start_tensors = reference_model.read_tensors(start_model)
    saved_tensors = reference_model.read_tensors(saved_model)
    saved = reference_model.load(config, saved_tensors)
    if saved.random_weights:
        return [f'After {trip}, the model lacks {findings.first_and_count(saved.random_weights)}.']
    if _SPEECH_TENSOR in start_tensors and _SPEECH_TENSOR not in saved_tensors:
        return [f'After {trip}, the model lacks the weights that generate speech (talker).']

    expected = findings.model_before_step(config, start_tensors, start_adapter).state_dict()
    errors = findings.relative_errors(saved.model.state_dict(), expected, floor=0)
    if not trip.is_fp32:
        for name in _saved_in_16_bits(config, saved_tensors):
            if errors[name] <= _16_BIT_TOLERANCE:
                del errors[name]

    changed = findings.worst_first(errors, _FP32_TOLERANCE)
    if not changed:
        return []
    dtypes = sorted({str(tensor.dtype).removeprefix('torch.') for tensor in saved_tensors.values()})
    return [
        f'After {trip}, {findings.first_and_count(changed)} has changed by {comparison.percent(errors[changed[0]])}, '
        f'although nothing was trained. The saved tensors are in {" and ".join(dtypes)}.'
    ]


def _saved_in_16_bits(config: Config, saved_tensors: Tensors) -> list[str]:
    """Return the parameter names of the weights that were not saved in fp32. Only these may have been rounded."""
    masks = {}
    for name, tensor in saved_tensors.items():
        masks[name] = torch.full(tensor.shape, float(tensor.dtype != torch.float32))
    return [name for name, mask in reference_model.load(config, masks).model.state_dict().items() if mask.any()]
