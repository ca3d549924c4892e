"""The expected results: the same training in plain transformers and AdamW. ms-swift only turns rows into tokens."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np

from tests.harness import method_losses
from tests.harness.ranks import in_process
from tests.harness.tensors import canonical, read_checkpoint
from tests.harness.tiny_models import VISION_MODELS

LORA_SCALE = 32 / 8  # upstream's default alpha and rank
# Megatron fuses these projections, so each group has one LoRA A matrix.
_SHARES_A_WITH = {'k_proj': 'q_proj', 'v_proj': 'q_proj', 'up_proj': 'gate_proj'}
_SHARES_A_WITH.update(dict.fromkeys(('in_proj_z', 'in_proj_b', 'in_proj_a'), 'in_proj_qkv'))


def encode(flags):
    """Return the dataset's rows, each with the tokens and labels that upstream's template gives it."""
    from swift.arguments import BaseArguments

    names = {'model', 'model_type', 'template', 'external_plugins', 'loss_scale'} & flags.keys()
    options = {name: flags[name] for name in ('use_chat_template', 'is_binary_loss_scale') if name in flags}
    template = BaseArguments(use_hf=True, **{name: str(flags[name]) for name in names}, **options).get_template()
    template.set_mode({None: 'train', 'dpo': 'rlhf', 'kto': 'kto', 'rm': 'rlhf'}[flags.get('rlhf_type')])
    template.task_type = flags.get('task_type', 'causal_lm').replace('seq_cls', 'causal_lm')
    lines = Path(flags['dataset']).read_text().splitlines()
    return [{**row, **template.encode(row, return_length=True)} for row in map(json.loads, lines)]


def _log_probability(model, row, prefix=''):
    """Return the sum of the log-probabilities of the row's supervised tokens."""
    import torch

    inputs = {name: row[prefix + name] for name in ('pixel_values', 'image_grid_thw') if prefix + name in row}
    if inputs:
        inputs['mm_token_type_ids'] = row[f'{prefix}mm_token_type_ids'][None]
    logits = model({**inputs, 'input_ids': torch.tensor([row[f'{prefix}input_ids']]), 'use_cache': False}).logits[0]
    return -torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(row[f'{prefix}labels'][1:]), reduction='sum')


def _sft_loss(model, start, rows):
    """Return the mean negative log-probability over the supervised tokens of all rows."""
    supervised = sum(label != -100 for row in rows for label in row['labels'][1:])
    return -sum(_log_probability(model, row) for row in rows) / supervised


def _preference_loss(flags):
    """Return the loss function of a DPO or KTO step.

    It takes the mean over micro-batches, because some losses compare the pairs within one micro-batch.
    """
    import torch

    from tests.harness.preference_losses import Answers, PairLoss, unpaired_loss

    pair_loss, size = PairLoss(flags), flags['micro_batch_size']

    def of_micro_batch(model, start, rows):
        sides = [
            Answers(
                *(torch.stack([_log_probability(network, row, side) for row in rows]) for network in (model, start)),
                tokens=torch.tensor([sum(label != -100 for label in row[f'{side}labels'][1:]) for row in rows]),
            )
            for side in ('chosen_', 'rejected_')
        ]
        if flags['rlhf_type'] == 'kto':
            return unpaired_loss(flags, *sides, torch.tensor([row['label'] for row in rows]))
        return pair_loss(*sides)

    def of_step(model, start, rows):
        return torch.stack([of_micro_batch(model, start, rows[i : i + size]) for i in range(0, len(rows), size)]).mean()

    return of_step


def _trainable(flags, base):
    """Map each checkpoint name to its trainable tensor. LoRA's shared matrices appear under each of their names."""
    import torch

    if not flags.get('adapters'):
        return {name: weight.clone().requires_grad_() for name, weight in base.items() if 'visual' not in name}
    adapter = {name: array for name, array in read_checkpoint(flags['adapters']).items() if not name.startswith('mtp')}
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in adapter.items()}
    owner = partial(re.sub, r'\w+(?=\.lora_A)', lambda match: _SHARES_A_WITH.get(match[0], match[0]))
    return {name: leaves[owner(name)] for name in leaves}


def _network(model, base, trainable):
    """Return a function that runs `model` with the trainable tensors in place of its own weights."""
    import torch

    weights = {**base, **trainable}
    for name, a in trainable.items():
        if '.lora_A.' in name:
            target = name.replace('.lora_A', '')
            weights[target] = base[target] + LORA_SCALE * trainable[name.replace('lora_A', 'lora_B')] @ a

    def assembled(name, parameter):
        if not (fused := re.fullmatch(r'(.*experts)\.(gate_up|down)_proj', name)):
            return weights[name]
        kinds, experts = fused[2].split('_'), range(len(parameter))
        return torch.stack(
            [torch.cat([weights[f'{fused[1]}.{i}.{kind}_proj.weight'] for kind in kinds]) for i in experts]
        )

    parameters = {name: assembled(name, parameter) for name, parameter in model.named_parameters()}
    return lambda inputs: torch.func.functional_call(model, parameters, kwargs=inputs)


def _train(flags):
    """Train in this process, and return what `reference_history` describes."""
    import torch
    import transformers

    multimodal = flags['model_type'] in VISION_MODELS
    auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(flags['model'], dtype=torch.float32).train()
    base = {name: torch.tensor(array) for name, array in canonical(dict(model.named_parameters())).items()}
    trainable = _trainable(flags, base)
    if head := read_checkpoint(flags['model']).get('score.weight', np.zeros(0)).tolist():
        trainable['score.weight'] = torch.tensor(head, requires_grad=True)
    start = _network(model, base, {name: tensor.detach().clone() for name, tensor in trainable.items()})
    leaves = list(dict.fromkeys(trainable.values()))
    groups = [
        {'params': [leaf for leaf in leaves if leaf.ndim > 1], 'weight_decay': 0.1},
        {'params': [leaf for leaf in leaves if leaf.ndim == 1], 'weight_decay': 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=flags['lr'], betas=(0.9, 0.95), eps=flags.get('adam_eps', 1e-8))
    loss_of = _preference_loss(flags) if 'rlhf_type' in flags else _sft_loss
    loss_of = method_losses.loss_of(flags, trainable) or loss_of
    rows, size = encode(flags), flags['global_batch_size']

    result = {'loss': [], 'grad_norm': []}
    for step in range(flags['train_iters']):
        loss = loss_of(_network(model, base, trainable), start, rows[step * size : (step + 1) * size])
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            result['gradients'] = canonical(
                {name: each.grad for name, each in trainable.items() if each.grad is not None}
            )
        result['loss'].append(loss.item())
        result['grad_norm'].append(torch.nn.utils.clip_grad_norm_(leaves, 1.0).item())
        optimizer.step()
    return {**result, 'weights': canonical(trainable)}


_histories = {}


def reference_history(flags):
    """Train in transformers, and return each step's `loss` and `grad_norm`, step 1's `gradients` and the `weights`."""
    key = json.dumps(flags, default=str, sort_keys=True)
    if key not in _histories:
        _histories[key] = in_process(_train, flags)
    return _histories[key]


def assert_matches(run, history):
    """Assert that a run has the losses and gradient norms of a `reference_history`, within 1e-4."""
    import pytest

    for metric in ('loss', 'grad_norm'):
        assert run.metric(metric) == pytest.approx(history[metric], rel=1e-4), metric
