"""Record which sequences each rank trains on, by step and micro-batch."""

import json
import os
import zlib
from collections import defaultdict

from tests.harness.probes import count_as_upstream


def _describe_sequences(batch, args):
    """Return each sequence of a collated micro-batch as its length and a checksum of its tokens."""
    lengths = batch['seq_lens']
    sequences = batch['input_ids']
    if args.padding_free:
        # Under context parallelism, the collator pads each sequence so that every rank gets two equal chunks of it.
        multiple = 2 * args.context_parallel_size if args.context_parallel_size > 1 else 1
        padded_lengths = [length + (-length % multiple) for length in lengths]
        sequences = batch['input_ids'][0, : sum(padded_lengths)].split(padded_lengths)

    described = []
    for tokens, length in zip(sequences, lengths, strict=True):
        described.append([length, zlib.crc32(tokens[:length].numpy().tobytes())])
    return described


def record_repeats():
    """The rank's result lists the tokens and the repeated tokens of each micro-batch, by step. This is a setup."""
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    train_step = Trainer.train_step
    steps = []

    def recorded(batches):
        for batch in batches:
            lengths = batch['seq_lens']
            sequences = [tokens.tolist() for tokens in batch['input_ids'][0, : sum(lengths)].split(lengths)]
            # Count each different prefix once. Equal sequences keep a last token of their own.
            different = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
            distinct = len(different) + len(sequences) - len(set(map(tuple, sequences)))
            steps[-1].append((sum(lengths), sum(lengths) - distinct))
            yield batch

    def recording_step(self, iterator):
        steps.append([])
        return train_step(self, recorded(iterator))

    count_as_upstream(__file__)
    Trainer.train_step = recording_step
    return lambda: steps


def record_micro_batches():
    """Make each data-parallel rank write the micro-batches of each step to a file. This is a setup for `train`."""
    from megatron.core import mpu
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    train_step = Trainer.train_step

    def recording_step(self, iterator):
        micro_batches = []

        def recorded(batches):
            for batch in batches:
                if 'seq_lens' in batch:  # the key is missing before ms-swift 4.3, where no step is balanced
                    micro_batches.append(_describe_sequences(batch, self.args))
                yield batch

        # A virtual pipeline has a list of iterators, which all yield the same batches.
        if isinstance(iterator, list):
            result = train_step(self, [recorded(iterator[0]), *iterator[1:]])
        else:
            result = train_step(self, recorded(iterator))

        if mpu.get_model_parallel_group().rank() == 0 and mpu.get_context_parallel_rank() == 0:
            path = os.path.join(self.args.output_dir, f'micro-batches-{mpu.get_data_parallel_rank()}.jsonl')
            with open(path, 'a') as file:
                print(json.dumps([self.state.iteration, micro_batches]), file=file)
        return result

    count_as_upstream(__file__)
    Trainer.train_step = recording_step


def recorded_micro_batches(output_dir):
    """Return the recorded sequences as nested lists: [step][data-parallel rank][micro-batch][sequence]."""
    ranks_by_step = defaultdict(list)
    for file in sorted(output_dir.glob('micro-batches-*.jsonl')):
        for line in file.read_text().splitlines():
            step, micro_batches = json.loads(line)
            ranks_by_step[step].append(micro_batches)
    return list(ranks_by_step.values())
