"""message-fields: honour a message's `reasoning_content`, and its `"loss": false` on the last response.

Upstream: `RowPreprocessor._check_messages` deletes each key of a message other than `role`, `content`, `loss` and
`loss_scale` (and a tool's `name`). Under the default `--loss_scale`, the template uses a `loss_scale` only to tell 0
from other values. `Template._swift_encode` always supervises the end token of the last response.

Problem: reasoning that is stored in `reasoning_content` is not trained, and a weight such as 0.5 counts as 1. A last
response with `"loss": false` still trains its end token. The user gets no warning of any of this.

Fix: keep `reasoning_content`, and write it into the template's think block before the row is encoded. Mask the end
token of a masked last response. Warn when weights have no effect, and name the flag that applies them.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.datasets import misreadings, reasoning
from swift_guard.datasets.reading.message_formats import REASONING
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Original, Row, Template

_TEMPLATE = 'swift.template.base:Template'

PATCH = Patch(
    group='results',
    fault="A message's `reasoning_content` is dropped with no warning, and a `loss_scale` above 0 counts as 1 under "
    'the default `--loss_scale`. A last response with `"loss": false` still trains its end token.',
    retire_when="ms-swift's templates honour these keys, or warn that they do not.",
    contract={'_check_messages': 'A message keeps its `reasoning_content`.'},
    changes_numbers='Reasoning text is trained, and a masked last response is not.',
    fault_in={_TEMPLATE: '_swift_encode'},
    needs={
        _TEMPLATE: 'is_training template_backend template_meta is_binary_loss_scale loss_scale',
        'swift.template.template_meta:TemplateMeta': 'thinking_prefix non_thinking_prefix template_type',
    },
)


@PATCH.wraps('swift.dataset.preprocessor.core:RowPreprocessor._check_messages')
def keep_reasoning_content(original: Original[None], row: Row) -> None:
    """Put each message's reasoning back after upstream's check has deleted it."""
    messages = row.get('messages') or ()
    saved = [(message, message[REASONING]) for message in messages if message.get(REASONING)]
    original(row)
    for message, reasoning_text in saved:
        message[REASONING] = reasoning_text


@PATCH.wraps(f'{_TEMPLATE}._preprocess_inputs')
def apply_message_fields(original: Original[None], self: Template, inputs: Any) -> None:
    """Write the reasoning into the responses before a training row is encoded, and warn of ignored weights."""
    # A Jinja template gets the messages as they are, and decides for itself what to do with the reasoning.
    if self.is_training and self.template_backend == 'swift' and _have_extra_fields(inputs.messages):
        reasoning.write_into_content(inputs.messages, self.template_meta)
        _warn_if_weights_are_ignored(self, inputs.messages)
    original(self, inputs)


def _have_extra_fields(messages: list[Row]) -> bool:
    """Tell whether any message has more keys than `role` and `content`."""
    return any(len(message) > 2 for message in messages)


def _warn_if_weights_are_ignored(template: Template, messages: list[Row]) -> None:
    """Warn if a message has a weight other than 0 or 1, and the template uses weights only as a mask."""
    is_binary = template.is_binary_loss_scale
    if is_binary is None:  # the flag was not given, so --loss_scale decides
        is_binary = template.loss_scale.is_binary_loss_scale
    if is_binary and any(message.get('loss_scale') not in (None, 0, 1) for message in messages):
        warn_once(
            'Some messages in the dataset have a weight (weight or loss_scale), but every weight above 0 counts as 1. '
            'To apply the weights, add --is_binary_loss_scale false.'
        )


@PATCH.wraps(f'{_TEMPLATE}._swift_encode')
def mask_end_of_masked_last_response(original: Original[Any], self: Template, inputs: Any) -> Any:
    """Mask the end token of a last response with `"loss": false`, as upstream does for every earlier response."""
    # The last `response_length` contexts are the response itself, and then the template's suffix.
    contexts, loss_scales, response_length = original(self, inputs)

    is_trained = inputs.messages[-1].get('loss')
    if isinstance(is_trained, list):  # upstream has merged several messages into this response
        is_trained = is_trained[-1]
    suffix_length = response_length - 1
    if is_trained in (False, 0) and suffix_length > 0:
        loss_scales[-suffix_length:] = [0.0] * suffix_length
    return contexts, loss_scales, response_length


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='Messages with `reasoning_content`',
        consequence='The reasoning is left out of training.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the reasoning in this job's dataset, which would be left out",
    )
)
def reasoning_is_left_out(job: JobFacts) -> str | Possibly | None:
    if not misreadings.template_takes_reasoning(job):
        return None
    return misreadings.dropped_reasoning(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='Messages with `reasoning_content`, and a template without a think block',
        consequence='The reasoning is left out of training.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='If the model should learn the reasoning, write it into the responses or choose another '
        '`--template`, and train again.',
        corrects=None,
    )
)
def template_has_no_think_block(job: JobFacts) -> str | Possibly | None:
    if misreadings.template_takes_reasoning(job):
        return None
    return misreadings.dropped_reasoning(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='SFT or pre-training on messages with a `loss_scale` or `weight` other than 0 and 1, without '
        '`--is_binary_loss_scale false`',
        consequence='Every weight above 0 counts as 1.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Train again with `--is_binary_loss_scale false`. Releases of ms-swift without that flag need an '
        'upgrade, and those before 4.2 also ignore a `loss_scale` of 0.',
        corrects=None,
    )
)
def weights_count_as_one(job: JobFacts) -> str | Possibly | None:
    return misreadings.ignored_weight(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='A last response with `"loss": false`',
        consequence="That response's end token is trained on.",
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="the loss mask of this job's masked last responses",
    )
)
def end_of_masked_response_is_trained(job: JobFacts) -> str | Possibly | None:
    return misreadings.masked_last_response(job)
