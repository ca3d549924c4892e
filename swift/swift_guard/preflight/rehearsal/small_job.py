"""Turn a job into a small job of the same kind: a shrunken model with random weights, and a few rows of the data."""

import contextlib
import dataclasses
import os
import traceback
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from swift_guard import SwiftGuardError
from swift_guard.preflight.checks import BUG_NOTICE, NotChecked
from swift_guard.preflight.job import Job, format_flags
from swift_guard.preflight.planning import dry_run, plan
from swift_guard.preflight.planning.plan import CheckedJob
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.rehearsal import scale_down, small_model
from swift_guard.preflight.rehearsal.data_sample import DataSample
from swift_guard.preflight.rehearsal.ranks import LocalRanks
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_portable_backend
from swift_guard.upstream import Parameter, Pipeline, Tensor, np, swift, torch

STEPS = 4  # the length of the training
SAVED_STEP = 2  # the job evaluates and saves every so many steps, and is resumed from the first checkpoint

# A model whose weights are above the limit after shrinking is not checked. See `weight_limit`.
REHEARSAL_WEIGHT_BYTES = 400 << 20  # 400 MiB, because all ranks of a rehearsal share one machine
MAX_WEIGHT_BYTES = 4 << 30  # 4 GiB. One device trains the complete model, which takes about nine times as much
# The reference step holds about a dozen fp32 copies of the bf16 weights, with gradients, moments and transformers' own.
_HOST_BYTES_PER_WEIGHT_BYTE = 32

# These flags need the real model's weights or its vocabulary. The report says that they were removed.
_REAL_MODEL_FLAGS = (*WEIGHT_FLAGS, 'ref_model', 'new_special_tokens')
# These flags describe the real schedule and the real data, which the small job replaces.
_REAL_RUN_FLAGS = (
    'num_train_epochs',
    'save_strategy',
    'lr_decay_iters',
    'lr_warmup_iters',
    'lr_warmup_fraction',
    'min_lr',
    'lr_warmup_init',
    'lr_wsd_decay_iters',
    'finetune',
    'save_total_limit',
    'dataset_num_proc',
    'packing_num_proc',
    'split_dataset_ratio',
    'interleave_prob',
    'columns',
    'cached_dataset',
    'cached_val_dataset',
)
_SHORT_SCHEDULE = {
    'train_iters': STEPS,
    'save_steps': SAVED_STEP,
    'eval_steps': SAVED_STEP,
    'eval_iters': 1,
    'logging_steps': 1,
    'lr': 1e-3,  # a usual learning rate would not change a bf16 weight in four steps
    'lr_decay_style': 'constant',
    'dataloader_num_workers': 0,
}

# With these variables, the templates of ms-swift turn an image or a video into only a few tokens.
SMALL_MEDIA_VARIABLES = {
    'MAX_PIXELS': '16384',
    'VIDEO_MAX_PIXELS': '16384',
    'VIDEO_MIN_PIXELS': '16384',
    'IMAGE_MAX_TOKEN_NUM': '16',
    'VIDEO_MAX_TOKEN_NUM': '16',
    'VIDEO_MIN_TOKEN_NUM': '16',
    'FPS_MIN_FRAMES': '2',
    'FPS_MAX_FRAMES': '2',
}


@dataclasses.dataclass
class SmallJob:
    """A job that is small enough to rehearse, with the files and variables that it needs."""

    job: Job
    changes: list[str]  # how it differs from the user's job, for the report
    data: DataSample
    # The folder of a LoRA adapter with random weights. In a new adapter, B is zero, so A would get no gradient.
    adapter: Path
    variables: dict[str, str]  # the environment variables that its ranks need


def make(checked: CheckedJob, data: DataSample, max_ranks: int, sandbox: Sandbox, *, native_kernels: bool) -> SmallJob:
    """Write the small job's model and data into the sandbox, and return the job.

    With `native_kernels`, the job keeps the flags that need those kernels, and its model has sizes that they accept.
    """
    job = checked.job
    resolved_args = checked.stages[0].args
    if not native_kernels:
        job = for_portable_backend(job).job
    job = job.changed(tuner_type=resolved_args.tuner_type)

    removed_flags = {name: job[name] for name in _REAL_MODEL_FLAGS if job[name]}
    job = job.without(*_REAL_MODEL_FLAGS, *_REAL_RUN_FLAGS).changed(**_SHORT_SCHEDULE)
    job, rank_changes = scale_down.with_fewer_ranks(job, max_ranks)
    job, length_changes = scale_down.with_shorter_samples(job, resolved_args.max_length, data.max_tokens)

    # Packing makes one sample out of several rows, so it needs more rows.
    min_rows = job['global_batch_size'] * (16 if job['packing'] else 2)
    dataset = [data.write(sandbox.folder / 'sample.jsonl', min_rows)]
    variables = _rank_variables(sandbox)
    os.environ.update(variables)

    adapter_folder = sandbox.folder / 'lora'
    job = job.changed(dataset=dataset, val_dataset=dataset, model_kwargs=None)
    if data.failing_lines and _replaces_failing_rows(resolved_args):
        with_failing_rows = data.with_failing_rows().write(sandbox.folder / 'with-failing-rows.jsonl', min_rows)
        job = job.changed(dataset=[with_failing_rows], lazy_tokenize=True)
    with _errors_as_bugs(job, sandbox):
        job, model_changes = small_model.write_config(
            job,
            sandbox.processor.model_info.config,
            sandbox.folder / 'model',
            native_kernels=native_kernels,
            real_max_length=resolved_args.max_length,
        )
        job = sandbox.open_model(job)

    one_rank_job = for_portable_backend(job).job.on_one_rank().changed(perform_initialization=True)
    try:
        _require_small_weights(one_rank_job, weight_limit(native_kernels=native_kernels), sandbox)
        _write_random_weights(one_rank_job, adapter_folder, sandbox)
    except NotChecked:
        raise
    except SwiftGuardError as error:
        raise NotChecked(f'A {job["model_type"]} model cannot be shrunk: {error}') from None

    changes = [*model_changes, 'random weights', *rank_changes, *length_changes]
    if removed_flags:
        changes.append(f'without {format_flags(removed_flags)}')
    return SmallJob(job, changes, data, adapter_folder, variables)


def _replaces_failing_rows(args: SimpleNamespace) -> bool:
    """Return whether the job replaces a row that fails to encode while it trains, in a way that a resume can repeat."""
    # With virtual pipeline stages, several data loaders take their replacements from one list.
    has_several_loaders = args.virtual_pipeline_model_parallel_size
    return bool(args.lazy_tokenize) and not (args.strict or args.streaming or args.packing or has_several_loaders)


def _rank_variables(sandbox: Sandbox) -> dict[str, str]:
    """Return the environment variables that the ranks of the small job need."""
    tokenizer = getattr(sandbox.processor, 'tokenizer', sandbox.processor)
    # A generative reranker reads the logits of two tokens. Any two will do, if they are in the small vocabulary.
    positive_token, negative_token = tokenizer.convert_ids_to_tokens([70, 80])
    return {
        **SMALL_MEDIA_VARIABLES,
        **sandbox.cache_variables,
        'GENERATIVE_RERANKER_POSITIVE_TOKEN': positive_token,
        'GENERATIVE_RERANKER_NEGATIVE_TOKEN': negative_token,
    }


@contextlib.contextmanager
def _errors_as_bugs(job: Job, sandbox: Sandbox) -> Iterator[None]:
    """Report an error in the block as a bug of swift-guard. The real model has already been opened and built."""
    try:
        yield
    except NotChecked:
        raise
    except Exception as error:
        with sandbox.log.open('a') as log:
            traceback.print_exc(file=log)
        reason = Failure.from_error(error).message.rstrip('.')
        raise NotChecked(
            f'Shrinking this {job["model_type"]} model failed: {reason}. {BUG_NOTICE} '
            f"Please report it, with the model's config.json and the log {sandbox.save_log()}."
        ) from None


def weight_limit(*, native_kernels: bool) -> int:
    """Return how many bytes the weights of a shrunken model may take on this machine."""
    import psutil

    if not native_kernels:
        return REHEARSAL_WEIGHT_BYTES
    # Unlike the free memory, the total is the same on equal nodes, so they all reach the same decision.
    fitting_bytes = psutil.virtual_memory().total // _HOST_BYTES_PER_WEIGHT_BYTE
    return max(REHEARSAL_WEIGHT_BYTES, min(fitting_bytes, MAX_WEIGHT_BYTES))


def _require_small_weights(job: Job, limit_bytes: int, sandbox: Sandbox) -> None:
    """Raise unless the model can be built, and its weights are within the limit. No memory is allocated for them."""
    stages = dry_run.build(job, sandbox)
    if isinstance(stages, Failure):
        # A flag can depend on the real sizes. But without the job's flags, only the shrunken config can be the cause.
        minimal_stages = dry_run.build(plan.minimal_job(job), sandbox)
        if isinstance(minimal_stages, Failure):
            with _errors_as_bugs(job, sandbox):
                raise SwiftGuardError(minimal_stages.message)
        raise SwiftGuardError(stages.message)

    weight_bytes = stages[0].weight_bytes
    if weight_bytes > limit_bytes:
        raise SwiftGuardError(
            f'its weights would still take {weight_bytes >> 20} MiB, and the limit is {limit_bytes >> 20} MiB.'
        )


def _write_random_weights(job: Job, adapter_folder: Path, sandbox: Sandbox) -> None:
    """Write random weights into the job's model folder and, for a LoRA job, a random adapter into `adapter_folder`."""
    ranks = LocalRanks(sandbox)
    ranks.run(job, partial(_save_random_weights, folder=Path(job['model']), as_adapter=False))
    if job['tuner_type'] != 'full':
        ranks.run(job, partial(_save_random_weights, folder=adapter_folder, as_adapter=True))


def _save_random_weights(pipeline: Pipeline, folder: Path, *, as_adapter: bool) -> None:
    """Build the model on this rank, randomise it and save it.

    The bridge does the saving, because it knows the weight names of every architecture, including its MTP layers.
    """
    args = pipeline.args
    models = swift.megatron.model.get_mcore_model(args, pipeline.template.config)
    if as_adapter:
        swift.megatron.utils.prepare_mcore_model(args, models[0])
    for name, parameter in models[0].named_parameters():
        parameter.data.copy_(_random_values(name, parameter))
    models[0].config.bridge.save_weights(models, str(folder), peft_format=as_adapter)
    if as_adapter:
        (folder / 'adapter_config.json').write_text('{}')  # the job's own flags describe the adapter


def _random_values(name: str, parameter: Parameter) -> Tensor:
    """Return random values for a parameter. The name is the seed, so that every node gets the same bits."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(parameter.shape, np.float32)

    # The values are large enough for every layer to affect the loss, and small enough that no layer dominates it.
    if 'lora_B' in name:
        deviation = 0.02
    else:
        output_size = max([1, *parameter.shape[:1]])
        fan_in = parameter.numel() / output_size
        deviation = min(0.1, fan_in**-0.5)

    is_norm_scale = parameter.ndim <= 1 and bool((parameter == 1).all())
    mean = 1 if is_norm_scale else 0
    return torch.as_tensor(noise * deviation + mean)
