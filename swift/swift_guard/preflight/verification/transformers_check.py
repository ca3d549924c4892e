"""Check that Megatron computes the same loss and gradients as plain transformers.

Both run the same step in fp32, in one process on the CPU. `repeat_step` runs there after Megatron's step, and
`make_check` compares the results.
"""

import shutil
import traceback
from pathlib import Path
from typing import Any

from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.rehearsal import comparison, gradients, step
from swift_guard.upstream import IGNORE_INDEX, Config, Json, Model, Row, Tensor, Tensors, Trainer, torch

TOLERANCE = 1e-3  # relative
# transformers chooses experts by itself, and even in fp32 it can break a near tie differently.
TOLERANCE_WITH_EXPERTS = 2e-2

# The tensors of an encoded row that transformers understands, besides the tokens and the labels.
_KNOWN_INPUTS = {
    'pixel_values',
    'image_grid_thw',
    'pixel_values_videos',
    'video_grid_thw',
    'mm_token_type_ids',
    'position_ids',
}


def make_job(reference: Job) -> Job | None:
    """Return a plain SFT or DPO job that trains all weights, or None if the model does not predict tokens."""
    if reference['rlhf_type'] == 'rm' or reference['task_type'] not in (None, 'causal_lm'):
        return None
    job = plan.minimal_job(reference).changed(freeze_vit=False, freeze_aligner=False)
    if job['rlhf_type'] == 'kto':  # KTO's rows can be trained as SFT rows
        job = Job('sft', job.without('rlhf_type').flags)
    return step.in_fp32(job)


def repeat_step(trainer: Trainer, rows: list[Row], megatron_gradients: Tensors) -> Json:
    """Run the step's rows through transformers, and return the measurements of both implementations.

    If transformers cannot run the model, return only the reason, as `obstacle`. That is no fault of the job.
    """
    try:
        model_folder = Path(trainer.args.model)
        model = _load_model(model_folder).train()
        # Token ids wrap around in the small vocabulary, as they do in Megatron's model.
        embedding = model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].fmod(len(embedding.weight)))

        loss = _loss(model, trainer, rows)
        loss.backward()
        transformers_gradients = {}
        for name, parameter in model.named_parameters():
            transformers_gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        converted_gradients = _in_transformers_format(megatron_gradients, model_folder)
    except Exception as error:
        traceback.print_exc()
        return {'obstacle': Failure.from_error(error).message[:200]}

    return {
        'megatron': _summarise(converted_gradients),
        'transformers': {**_summarise(transformers_gradients), 'loss': loss.item()},
        'tolerance': TOLERANCE_WITH_EXPERTS if trainer.config.num_moe_experts else TOLERANCE,
    }


def make_check(measured: Json) -> Check:
    """Return the check `transformers`, from a measurement that includes the result of `repeat_step`."""
    if 'obstacle' in measured:
        return Check('transformers', 'warning', f'The model was not compared with transformers: {measured["obstacle"]}')
    return comparison.compare(
        'transformers',
        {**measured['megatron'], 'loss': measured['loss']},
        measured['transformers'],
        'the same step in transformers',
        comparison.Tolerances(measured['tolerance']),
        compare_updates=False,
    )


def _summarise(gradient_by_name: Tensors) -> Json:
    return {'gradients': step.sketches(gradient_by_name), 'grad_norm': gradients.total_norm(gradient_by_name)}


def _load_model(folder: Path) -> Model:
    """Load a model with transformers, in fp32. Of an Omni model, return only the part that is trained."""
    import transformers

    # mcore-bridge registers its own rotary function under this name, which transformers would then use too.
    transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.pop('default', None)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model, loading_info = _model_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation='eager', output_loading_info=True
    )

    trained_model = getattr(model, 'thinker', model)
    missing_weights = list(loading_info['missing_keys'])
    if trained_model is not model:
        missing_weights = [name for name in missing_weights if name.startswith('thinker.')]
    if missing_weights:
        raise LookupError(f'transformers expects a weight named {missing_weights[0]}, which Megatron does not have.')
    return trained_model


def _model_class(config: Config) -> Any:
    """Return the class that transformers uses to generate text with a model of this config."""
    import transformers

    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    return getattr(transformers, config.architectures[0])


def _loss(model: Model, trainer: Trainer, rows: list[Row]) -> Tensor:
    """Return the SFT loss or the DPO loss of these rows."""
    if trainer.args.rlhf_type is None:
        supervised_tokens = 0
        for row in rows:
            supervised_tokens += len([label for label in row['labels'][1:] if label != IGNORE_INDEX])
        log_probabilities = torch.stack([_log_probability(model, row, '') for row in rows])
        return -log_probabilities.sum() / supervised_tokens

    margins = torch.stack(
        [_log_probability(model, row, 'chosen_') - _log_probability(model, row, 'rejected_') for row in rows]
    )
    reference_margins = margins.detach()  # in the first step, the model equals its own reference model
    return -torch.nn.functional.logsigmoid(trainer.args.beta * (margins - reference_margins)).mean()


def _log_probability(model: Model, row: Row, prefix: str) -> Tensor:
    """Return the summed log-probability of the supervised tokens of the sequence whose fields start with `prefix`."""
    token_ids = torch.as_tensor(row[f'{prefix}input_ids'])
    labels = torch.as_tensor(row[f'{prefix}labels'])

    inputs = {}
    for name, value in row.items():
        if name.startswith(prefix) and torch.is_tensor(value):
            # A processor makes its tensors in inference mode, and a backward pass accepts only a clone of those.
            inputs[name.removeprefix(prefix)] = value.clone()
    if 'mm_token_type_ids' in inputs:
        inputs['mm_token_type_ids'] = inputs['mm_token_type_ids'].view(1, -1)
    unknown_inputs = inputs.keys() - _KNOWN_INPUTS
    if unknown_inputs:
        raise LookupError(f'this check cannot pass the model input `{min(unknown_inputs)}` to transformers.')
    inputs.pop('position_ids', None)  # transformers works them out by itself

    logits = model(input_ids=token_ids[None], use_cache=False, **inputs).logits[0]
    wrapped_labels = labels[1:].fmod(logits.shape[-1])
    return -torch.nn.functional.cross_entropy(logits[:-1], wrapped_labels, reduction='sum')


def _in_transformers_format(megatron_gradients: Tensors, model_folder: Path) -> Tensors:
    """Give exported gradients the names and shapes of transformers' parameters.

    transformers renames and merges weights while it loads them. So the gradients are saved and loaded as weights.
    """
    from safetensors.torch import save_file

    folder = model_folder.with_name('gradients')
    folder.mkdir()
    shutil.copy(model_folder / 'config.json', folder)
    contiguous = {name: gradient.contiguous() for name, gradient in megatron_gradients.items()}
    save_file(contiguous, folder / 'model.safetensors', {'format': 'pt'})
    return {name: parameter.detach() for name, parameter in _load_model(folder).named_parameters()}
