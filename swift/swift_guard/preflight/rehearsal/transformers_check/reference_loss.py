"""Compute the loss and the gradients of the compared step in transformers.

Each sample runs alone and without padding, so the result does not depend on how Megatron has padded or packed the
samples.
"""

import contextlib
import inspect
from contextlib import AbstractContextManager

from swift_guard.preflight.rehearsal.transformers_check import aux_reference, distillation, reference_model
from swift_guard.preflight.rehearsal.transformers_check.distillation import Distillation
from swift_guard.preflight.rehearsal.transformers_check.megatron_step import MegatronStep
from swift_guard.upstream import IGNORE_INDEX, Config, Model, Row, Tensor, Tensors, torch

# transformers is not given these fields of an encoded row. It works the positions out by itself.
_NOT_PASSED = ('input_ids', 'labels', 'loss_scale', 'position_ids', 'attention_mask')
# The input that says which tokens are media, and its values. Some templates of ms-swift do not make it.
_TOKEN_TYPES = 'mm_token_type_ids'
_IMAGE = 1
_VIDEO = 2


def loss_and_gradients(model: Model, step: MegatronStep) -> tuple[float, Tensors]:
    """Return the loss that the step should log, and the gradient of every tensor of the model by its parameter name."""
    language_model = _language_model(model)
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(_wrapped_token_ids(language_model))
        if step.aux_losses:
            router_logits = hooks.enter_context(aux_reference.recorded_router_logits(language_model))
        if step.distillation:
            logged_loss = objective = _gkd_loss(language_model, step.rows, step.distillation)
        elif step.dpo_beta is None:
            logged_loss, objective = _sft_losses(language_model, step.rows, step.rows_per_mean)
        else:
            logged_loss = objective = _dpo_loss(language_model, step.rows, step.dpo_beta)
    if step.aux_losses:
        objective = objective + aux_reference.total_loss(step.aux_losses, router_logits)
    objective.backward()

    gradients = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        gradients[name] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    return logged_loss.item(), gradients


def _language_model(model: Model) -> Model:
    """Return the part of an Omni model that writes text. Any other model is returned as it is."""
    return getattr(model, 'thinker', model)


def _wrapped_token_ids(model: Model) -> AbstractContextManager[object]:
    """Return a context in which token ids wrap around in the small vocabulary, as they do in Megatron's model."""
    embedding = model.get_input_embeddings()
    return embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].fmod(len(embedding.weight)))


def _sft_losses(model: Model, rows: list[Row], rows_per_mean: int) -> tuple[Tensor, Tensor]:
    """Return the mean loss over the supervised tokens of all rows, and the mean of that mean over groups of rows."""
    supervised_tokens = []
    row_losses = []
    for row in rows:
        supervised_tokens.append(len([label for label in row['labels'][1:] if label != IGNORE_INDEX]))
        token_losses = _token_losses(model, row, prefix='')
        if row.get('loss_scale') is not None:
            token_losses = token_losses * torch.as_tensor(row['loss_scale'][1:])
        row_losses.append(token_losses.sum())

    group_losses = torch.stack(row_losses).view(-1, rows_per_mean).sum(dim=1)
    group_tokens = torch.tensor(supervised_tokens).view(-1, rows_per_mean).sum(dim=1)
    return group_losses.sum() / group_tokens.sum(), (group_losses / group_tokens.clamp(min=1)).mean()


def _dpo_loss(model: Model, rows: list[Row], beta: float) -> Tensor:
    """Return the sigmoid loss of DPO's first step, in which the model equals its own reference model."""
    row_margins = []
    for row in rows:
        row_margins.append(_token_losses(model, row, 'rejected_').sum() - _token_losses(model, row, 'chosen_').sum())
    margins = torch.stack(row_margins)
    return -torch.nn.functional.logsigmoid(beta * (margins - margins.detach())).mean()


def _gkd_loss(student: Model, rows: list[Row], settings: Distillation) -> Tensor:
    """Return the mean over all supervised tokens of the divergence from the teacher, plus the weighted SFT loss."""
    teacher_config = reference_model.read_config(settings.teacher)
    teacher = _language_model(
        reference_model.load(teacher_config, reference_model.read_tensors(settings.teacher)).model
    )

    losses = []
    for row in rows:
        with torch.no_grad(), _wrapped_token_ids(teacher):
            teacher_logits = _logits(teacher, row, prefix='')
        student_logits = _logits(student, row, prefix='')
        cross_entropies = _cross_entropies(student_logits, row['labels'])
        for position, label in enumerate(row['labels'][1:]):
            if label != IGNORE_INDEX:
                divergence = distillation.divergence(settings, student_logits[position], teacher_logits[position])
                losses.append(divergence + settings.sft_alpha * cross_entropies[position])
    return torch.stack(losses).mean()


def _token_losses(model: Model, row: Row, prefix: str) -> Tensor:
    """Return the cross-entropy at each position of the sequence whose fields start with `prefix`."""
    return _cross_entropies(_logits(model, row, prefix), row[f'{prefix}labels'])


def _logits(model: Model, row: Row, prefix: str) -> Tensor:
    """Return the logits at each position of the sequence whose fields start with `prefix`."""
    token_ids = torch.as_tensor(row[f'{prefix}input_ids'])[None]
    media_inputs = _media_inputs(model, row, prefix)
    output = model(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False, **media_inputs)
    return output.logits[0]


def _cross_entropies(logits: Tensor, labels: list[int]) -> Tensor:
    """Return the cross-entropy of each position's logits with the next position's label."""
    # `fmod` keeps the sign, so the label -100 stays.
    wrapped_labels = torch.as_tensor(labels)[1:].fmod(logits.shape[-1])
    return torch.nn.functional.cross_entropy(logits[:-1], wrapped_labels, reduction='none')


def _media_inputs(model: Model, row: Row, prefix: str) -> Tensors:
    """Return the tensors that the template has made of a sequence's images, videos and audio."""
    accepted_names = inspect.signature(model.forward).parameters
    inputs = {}
    for field, value in row.items():
        name = field.removeprefix(prefix)
        if not field.startswith(prefix) or not torch.is_tensor(value) or name in _NOT_PASSED:
            continue
        if name not in accepted_names:
            raise LookupError(f'the template makes the input `{name}`, which the model in transformers does not take.')
        # A processor makes its tensors in inference mode, and a backward pass accepts only a clone of those.
        inputs[name] = value.clone()
        if value.is_floating_point():
            inputs[name] = inputs[name].float()  # Llama 4's processor always returns bf16
        if name.endswith('token_type_ids'):
            inputs[name] = inputs[name].view(1, -1)

    if inputs and _TOKEN_TYPES in accepted_names and _TOKEN_TYPES not in inputs:
        inputs[_TOKEN_TYPES] = _token_types(model.config, torch.as_tensor(row[f'{prefix}input_ids']))[None]
    return inputs


def _token_types(config: Config, token_ids: Tensor) -> Tensor:
    """Return the type of each token, as a processor would. transformers derives the positions of media from these."""
    types = torch.zeros_like(token_ids)
    for key, token_type in (('image_token_id', _IMAGE), ('video_token_id', _VIDEO)):
        if getattr(config, key, None) is not None:
            types[token_ids == getattr(config, key)] = token_type

    if getattr(config, 'video_start_token_id', None) is not None:  # GLM fills a video's frames with image tokens
        started = (token_ids == config.video_start_token_id).cumsum(0)
        ended = (token_ids == config.video_end_token_id).cumsum(0)
        types[(types == _IMAGE) & (started > ended)] = _VIDEO
    return types
