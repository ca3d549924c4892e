"""With chunked cross-entropy, training keeps no logits and gets the same losses and gradient norms."""

import pytest

from tests.harness import datasets
from tests.harness.training import LEAN, train, without
from tests.matrix.configurations import Configuration

VOCABULARY = 384


def note_widest_saved_tensor():
    """The rank's result is the width of the widest per-token tensor that is saved for the backward pass."""
    import torch
    from mcore_bridge.model import GPTModel

    widths = [0]
    forward = GPTModel.forward

    def note(tensor):
        widths.append(tensor.shape[-1] if tensor.ndim == 3 else 0)
        return tensor

    def watched(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return forward(*args, **kwargs)

    GPTModel.forward = watched
    return lambda: max(widths)


def assert_same(chunked, unpatched):
    for metric in ('loss', 'grad_norm'):
        assert chunked.metric(metric) == pytest.approx(unpatched.metric(metric), rel=1e-4)


def test_the_logits_are_not_kept(sft, tmp_path):
    unpatched = train(sft, tmp_path / 'unpatched', note_widest_saved_tensor, env={**LEAN, **without('lean-head')})
    chunked = train(sft, tmp_path / 'chunked', note_widest_saved_tensor, env=LEAN)
    assert_same(chunked, unpatched)
    assert unpatched.job.results[0] == VOCABULARY
    assert chunked.job.results[0] < VOCABULARY


@pytest.mark.long
def test_tensor_parallel_mtp(bench):
    assert not bench.faults(Configuration('hybrid-mtp', tp=2, sp=True, ep=2), LEAN)


def test_overlap_loss_scales_and_a_micro_batch_without_a_supervised_token(sft, tiny, tmp_path):
    rows = datasets.chat_rows(24)
    for index, row in enumerate(rows):
        row['messages'][1].update({'loss': False} if index % 4 == 1 else {'loss_scale': 1.0 + index % 3})
    flags = {**sft, **tiny('llama'), 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows), 'train_iters': 3}
    flags.update(micro_batch_size=1, is_binary_loss_scale=False, overlap_grad_reduce=True, overlap_param_gather=True)
    chunked = train(flags, tmp_path / 'chunked', ranks=2, env=LEAN)
    unpatched = train(flags, tmp_path / 'unpatched', ranks=2)
    assert_same(chunked, unpatched)


def test_an_output_layer_with_an_adapter_gets_one_warning(sft, tmp_path):
    flags = {**sft, 'tuner_type': 'lora', 'modules_to_save': 'output_layer', 'merge_lora': False, 'train_iters': 2}
    run = train(flags, tmp_path, env=LEAN)
    assert len(run.losses) == 2
    assert run.job.output.count('SWIFT_GUARD_LEAN_HEAD has no effect: the output layer has an adapter') == 1
