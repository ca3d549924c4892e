"""The same training in plain transformers and AdamW. Upstream only turns rows into tokens."""

import copy
import json
from pathlib import Path

from tests.harness.ranks import in_process


def _encode(flags, mode):
    from swift.arguments import BaseArguments

    names = {'model', 'model_type', 'template', 'external_plugins'} & flags.keys()
    template = BaseArguments(use_hf=True, **{name: str(flags[name]) for name in names}).get_template()
    template.set_mode(mode)
    return [template.encode(json.loads(line)) for line in Path(flags['dataset']).read_text().splitlines()]


def _log_probability(model, row, prefix=''):
    """Of the row's supervised tokens, summed."""
    import torch

    media = {name: row[name] for name in ('pixel_values', 'image_grid_thw') if name in row}
    if media:
        media['mm_token_type_ids'] = row['mm_token_type_ids'][None]
    logits = model(input_ids=torch.tensor([row[f'{prefix}input_ids']]), use_cache=False, **media).logits[0]
    return -torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(row[f'{prefix}labels'][1:]), reduction='sum')


def _sft_loss(model, start, rows):
    supervised = sum(label != -100 for row in rows for label in row['labels'][1:])
    return -sum(_log_probability(model, row) for row in rows) / supervised


def _dpo_loss(model, start, rows, beta=0.1):
    import torch

    def margin(network, row):
        return _log_probability(network, row, 'chosen_') - _log_probability(network, row, 'rejected_')

    advantages = torch.stack([margin(model, row) - margin(start, row) for row in rows])
    return -torch.nn.functional.logsigmoid(beta * advantages).mean()


def _train(flags):
    import torch
    import transformers

    multimodal = flags['model_type'] == 'qwen3_5_moe'
    auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(flags['model'], dtype=torch.float32).train()
    if multimodal:
        model.model.visual.requires_grad_(False)
    start = copy.deepcopy(model).requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {'params': [parameter for parameter in trained if parameter.ndim > 1], 'weight_decay': 0.1},
        {'params': [parameter for parameter in trained if parameter.ndim == 1], 'weight_decay': 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=flags['lr'], betas=(0.9, 0.95))
    mode, loss_of = ('rlhf', _dpo_loss) if 'rlhf_type' in flags else ('train', _sft_loss)
    rows, size = _encode(flags, mode), flags['global_batch_size']

    history = {'loss': [], 'grad_norm': []}
    for step in range(flags['train_iters']):
        loss = loss_of(model, start, rows[step * size : (step + 1) * size])
        optimizer.zero_grad()
        loss.backward()
        history['loss'].append(loss.item())
        history['grad_norm'].append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
    return history


_histories = {}


def reference_history(flags):
    key = json.dumps(flags, default=str, sort_keys=True)
    if key not in _histories:
        _histories[key] = in_process(_train, flags)
    return _histories[key]


def assert_matches(run, history):
    import pytest

    for metric, expected in history.items():
        assert run.metric(metric) == pytest.approx(expected, rel=1e-4), metric
