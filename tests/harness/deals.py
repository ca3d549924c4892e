"""Which sequences each rank trained on, by step and micro-batch."""

import json
import os
import zlib
from collections import defaultdict

from tests.harness.probes import count_as_upstream


def note_deals():
    """A setup for `train`. A sequence is its length and a digest of its tokens."""
    from megatron.core import mpu
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    step = Trainer.train_step

    def noting(self, batches):
        seen = []

        def watched(source):
            for batch in source:
                if 'seq_lens' not in batch:  # before ms-swift 4.3, where no step is balanced
                    yield batch
                    continue
                tokens, lengths = batch['input_ids'], batch['seq_lens']
                shards = self.args.context_parallel_size
                spans = [length + -length % (2 * shards if shards > 1 else 1) for length in lengths]
                rows = tokens[0, : sum(spans)].split(spans) if self.args.padding_free else tokens
                seen.append([[n, zlib.crc32(row[:n].numpy().tobytes())] for row, n in zip(rows, lengths, strict=True)])
                yield batch

        result = step(self, [watched(batches[0]), *batches[1:]] if isinstance(batches, list) else watched(batches))
        if mpu.get_model_parallel_group().rank() == mpu.get_context_parallel_rank() == 0:
            with open(os.path.join(self.args.output_dir, f'deals-{mpu.get_data_parallel_rank()}.jsonl'), 'a') as file:
                print(json.dumps([self.state.iteration, seen]), file=file)
        return result

    count_as_upstream(__file__)
    Trainer.train_step = noting


def deals_of(output_dir):
    """[step][data-parallel rank][micro-batch][sequence]"""
    steps = defaultdict(list)
    for file in sorted(output_dir.glob('deals-*.jsonl')):
        for step, batches in map(json.loads, file.read_text().splitlines()):
            steps[step].append(batches)
    return list(steps.values())
