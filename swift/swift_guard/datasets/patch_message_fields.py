from typing import Any

from swift_guard.datasets import reasoning
from swift_guard.datasets.reading.turns import REASONING
from swift_guard.log import warn_once
from swift_guard.patching import Patch
from swift_guard.upstream import Original, Row, Template

_TEMPLATE = 'swift.template.base:Template'
PATCH = Patch(
    group='results',
    fault="A message's `reasoning_content` vanishes, and so does its `loss_scale` under the default `--loss_scale`. "
    'A last answer with `"loss": false` still trains its end token.',
    retire_when="ms-swift's templates honour these keys, or say that they do not.",
    contract={'_check_messages': 'A message keeps its `reasoning_content`.'},
    changes_numbers='Reasoning text is trained, and a masked last response is not.',
    fault_in={_TEMPLATE: '_swift_encode'},
    needs={
        _TEMPLATE: 'is_training template_backend template_meta is_binary_loss_scale loss_scale',
        'swift.template.template_meta:TemplateMeta': 'thinking_prefix non_thinking_prefix template_type',
    },
)


@PATCH.wraps('swift.dataset.preprocessor.core:RowPreprocessor._check_messages')
def keep_the_reasoning(original: Original[None], row: Row) -> None:
    thoughts = [(message, message[REASONING]) for message in row.get('messages') or () if message.get(REASONING)]
    original(row)
    for message, thought in thoughts:
        message[REASONING] = thought


@PATCH.wraps(f'{_TEMPLATE}._preprocess_inputs')
def use_the_fields(original: Original[None], self: Template, inputs: Any) -> None:
    if self.is_training and self.template_backend == 'swift' and any(len(message) > 2 for message in inputs.messages):
        reasoning.write_into_content(inputs.messages, self.template_meta)
        chosen = self.is_binary_loss_scale
        binary = self.loss_scale.is_binary_loss_scale if chosen is None else chosen
        if binary and any(message.get('loss_scale') not in (None, 0, 1) for message in inputs.messages):
            warn_once(
                'The dataset gives messages a weight (weight or loss_scale), and each above 0 counts as 1. '
                'To apply them, add --is_binary_loss_scale false.'
            )
    original(self, inputs)


@PATCH.wraps(f'{_TEMPLATE}._swift_encode')
def mask_the_end_of_a_masked_answer(original: Original[Any], self: Template, inputs: Any) -> Any:
    """As upstream does for every answer but the last."""
    contexts, scales, answer_length = original(self, inputs)
    trained = inputs.messages[-1].get('loss')
    if (trained[-1] if isinstance(trained, list) else trained) in (False, 0) and answer_length > 1:
        scales[1 - answer_length :] = [0.0] * (answer_length - 1)
    return contexts, scales, answer_length
