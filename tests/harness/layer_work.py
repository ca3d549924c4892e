"""Count the tokens that go through the decoder's layers in training steps, recomputation included."""

import json
from pathlib import Path

from tests.harness.probes import count_as_upstream


def record_layer_work():
    """Make each rank write its count to a file after each step. This is a setup for `train`."""
    import torch.distributed as dist
    from megatron.core.transformer.transformer_layer import TransformerLayer
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    forward_mlp = TransformerLayer._forward_mlp
    train_step = Trainer.train_step
    counts = []

    def counting_mlp(self, hidden_states, *args, **kwargs):
        counts.append(hidden_states.shape[0] * hidden_states.shape[1])
        return forward_mlp(self, hidden_states, *args, **kwargs)

    def recording_step(self, iterator):
        counts.clear()
        result = train_step(self, iterator)
        with Path(self.args.output_dir, f'layer-work-{dist.get_rank()}.jsonl').open('a') as file:
            print(sum(counts), file=file)
        return result

    count_as_upstream(__file__)
    TransformerLayer._forward_mlp = counting_mlp
    Trainer.train_step = recording_step


def layer_work(output_dir):
    """Return the sum of the tokens of all calls of a layer, over all steps and ranks."""
    files = Path(output_dir).glob('layer-work-*.jsonl')
    return sum(json.loads(line) for file in files for line in file.read_text().splitlines())
