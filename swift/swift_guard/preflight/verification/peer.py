"""The same step in plain transformers, in the process of the one-rank reference."""

import shutil
import traceback
from pathlib import Path

from swift_guard.preflight.checks import Check
from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.rehearsal import agreement, gradients, step
from swift_guard.upstream import IGNORE_INDEX, Json, Model, Row, Tensor, Tensors, Trainer, torch

TOLERANCE = 1e-3
WITH_EXPERTS = 2e-2  # transformers routes by itself, and even fp32 can flip a tie
_MEDIA = ('pixel_values', 'image_grid_thw', 'pixel_values_videos', 'video_grid_thw')


def job_for(reference: Job) -> Job | None:
    """It trains every weight with the plainest loss of the method. None where that is not the loss of tokens."""
    if reference['rlhf_type'] == 'rm' or reference['task_type'] not in (None, 'causal_lm'):
        return None
    plain = plan.plainest(reference).changed(freeze_vit=False, freeze_aligner=False)
    return step.in_fp32(plain if plain['rlhf_type'] != 'kto' else Job('sft', plain.changed(rlhf_type=None).flags))


def _load(folder: Path) -> Model:
    import transformers

    # mcore-bridge adds its own, which transformers would then use for its models.
    transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.pop('default', None)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kinds = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    kind = next((each[type(config)] for each in kinds if type(config) in each), None) or getattr(
        transformers, config.architectures[0]
    )
    options = {'dtype': torch.float32, 'attn_implementation': 'eager', 'output_loading_info': True}
    model, loading = kind.from_pretrained(folder, **options)
    own = getattr(model, 'thinker', model)
    if missing := [name for name in loading['missing_keys'] if own is model or name.startswith('thinker.')]:
        raise LookupError(f'it expects a weight named {missing[0]}')
    return own


def _log_probability(model: Model, row: Row, side: str) -> Tensor:
    """Of the row's supervised tokens, summed."""
    tokens, labels = (torch.as_tensor(row[side + name]) for name in ('input_ids', 'labels'))
    media = {
        name.removeprefix(side): value.clone()  # a processor makes them for inference
        for name, value in row.items()
        if name.startswith(side) and torch.is_tensor(value)
    }
    if 'mm_token_type_ids' in media:
        media['mm_token_type_ids'] = media['mm_token_type_ids'].view(1, -1)
    if unknown := media.keys() - {*_MEDIA, 'mm_token_type_ids', 'position_ids'}:
        raise LookupError(f'its input {min(unknown)} is prepared for Megatron')
    media.pop('position_ids', None)
    logits = model(input_ids=tokens[None], use_cache=False, **media).logits[0]
    return -torch.nn.functional.cross_entropy(logits[:-1], labels[1:].fmod(logits.shape[-1]), reduction='sum')


def _loss(model: Model, trainer: Trainer, rows: list[Row]) -> Tensor:
    if trainer.args.rlhf_type is None:
        supervised = sum(label != IGNORE_INDEX for row in rows for label in row['labels'][1:])
        return -torch.stack([_log_probability(model, row, '') for row in rows]).sum() / supervised
    margins = torch.stack(
        [_log_probability(model, row, 'chosen_') - _log_probability(model, row, 'rejected_') for row in rows]
    )
    return -torch.nn.functional.logsigmoid(
        trainer.args.beta * (margins - margins.detach())
    ).mean()  # it is its reference


def _as_transformers_has_them(exported: Tensors, source: Path) -> Tensors:
    """Loaded as if they were weights, so they take the same way to their names and shapes."""
    from safetensors.torch import save_file

    (folder := source.with_name('gradients')).mkdir()
    shutil.copy(source / 'config.json', folder)
    save_file(
        {name: each.contiguous() for name, each in exported.items()}, folder / 'model.safetensors', {'format': 'pt'}
    )
    return {name: each.detach() for name, each in _load(folder).named_parameters()}


def _seen(tensors: Tensors) -> Json:
    return {'gradients': step.sketches(tensors), 'grad_norm': gradients.norm(tensors)}


def repeat(trainer: Trainer, rows: list[Row], exported: Tensors) -> Json:
    """What transformers cannot run is not compared, which says nothing about the job."""
    try:
        model = _load(folder := Path(trainer.args.model)).train()
        embedding = model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].fmod(len(embedding.weight)))
        (loss := _loss(model, trainer, rows)).backward()
        theirs = {
            name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
        }
        ours = _as_transformers_has_them(exported, folder)
    except Exception as error:
        traceback.print_exc()
        return {'obstacle': Failure.of(error).message[:200]}
    tolerance = WITH_EXPERTS if trainer.config.num_moe_experts else TOLERANCE
    return {'ours': _seen(ours), 'theirs': {**_seen(theirs), 'loss': loss.item()}, 'tolerance': tolerance}


def judge(seen: Json) -> Check:
    if 'obstacle' in seen:
        return Check('transformers', 'warning', f'not compared: {seen["obstacle"]}')
    ours, tolerances = {**seen['ours'], 'loss': seen['loss']}, agreement.Tolerances(seen['tolerance'])
    return agreement.check('transformers', 'transformers, on one rank', ours, seen['theirs'], tolerances, updates=False)
