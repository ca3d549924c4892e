"""Form some of a job's steps from its measured samples, as the job would, and count what each micro-batch holds.

The order comes from upstream's sampler, the packs from upstream's packer, and a balanced split from the balancer's own
planner. Start reading at `Simulation`.
"""

import itertools
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard import settings
from swift_guard.common import prefixes, timing
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.lengths import Lengths, Sample
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Planner, SampleLengths
from swift_guard.speed.balance.repeats import Repeats
from swift_guard.speed.balance.sampler_order import SamplerOrder
from swift_guard.speed.balance.stored_repeats import Anchors
from swift_guard.upstream import Array, Row, np

MAX_SIMULATED_ROWS = 100_000  # for data of which only a sample was measured
SIMULATED_STEPS = 24
PACKED_ROWS = 1000  # upstream's packer takes this many rows at a time, and one such round is simulated


class Counts(NamedTuple):
    """What the micro-batches of one step hold. Each array has the shape [micro-batch, rank]."""

    tokens: Array  # with padding
    repeated: Array  # the tokens that SWIFT_GUARD_SHARE_PREFIX=1 leaves out of the decoder's layers
    supervised: Array
    attention: Array  # the FLOPs of attention in one forward pass


def _draw_rows(data: Lengths, global_batch_size: int) -> Array:
    """Return a dataset like the job's, in random order. Each row is an index into `data.samples`."""
    random = np.random.default_rng(0)
    if len(data.samples) == data.rows:
        return random.permutation(data.rows)

    row_count = min(data.rows, max(MAX_SIMULATED_ROWS, global_batch_size))
    weights = np.array([sample.weight for sample in data.samples])
    return random.choice(len(weights), row_count, p=weights / weights.sum())


def _pack(rows: Array, samples: list[Sample], args: SimpleNamespace) -> list[list[int]]:
    """Return the packs that upstream makes of the first rows, each as indices into `samples`."""
    from swift.dataset.packing import calculate_matched_group

    sizes = [(index, sum(samples[index].lengths)) for index in rows[:PACKED_ROWS].tolist()]
    options = {}
    if hasattr(args, 'packing_strategy'):  # older releases have only one strategy
        options['strategy'] = args.packing_strategy
    # Where the job has more rows, it fills up the last pack from those.
    is_finished = len(rows) <= PACKED_ROWS
    packs, unfinished = calculate_matched_group(sizes, args.packing_length or args.seq_length, is_finished, **options)
    return [[index for index, _ in pack] for pack in packs or [unfinished]]


class Simulation:
    """Some steps of one job. An item is what the job's sampler draws: one sample, or one pack of samples."""

    def __init__(self, stage: Stage, data: Lengths) -> None:
        args = stage.args
        self._args = args
        self._samples = data.samples
        self._counted: dict[tuple[int, ...], list[float]] = {}
        layout = timing.Layout.of(args, bool(stage.config.num_moe_experts))
        self.cost_model = timing.CostModel(stage.arithmetic, layout, timing.ACCELERATOR)

        rows = _draw_rows(data, args.global_batch_size)
        self._items: list[list[int]] = rows[:, None].tolist()
        if args.packing:
            packs = _pack(rows, data.samples, args)
            item_count = max(len(packs), args.global_batch_size)
            self._items = list(itertools.islice(itertools.cycle(packs), item_count))

        self._first_epoch = self._draw_first_epoch()
        self._steps = np.random.default_rng(0).permutation(self._first_epoch)[:SIMULATED_STEPS]

    def original_steps(self) -> list[Counts]:
        """Return the counts of each simulated step, as unpatched ms-swift splits it."""
        return [self._count_step(step.tolist()) for step in self._steps]

    def balanced_steps(self, shares_prefixes: bool) -> list[Counts]:
        """Return the counts of the same steps, as balancing splits them in a job with or without shared prefixes."""
        args = self._args
        samples = [self._samples[index] for (index,) in self._items]  # a packed job cannot be balanced
        lengths = np.array([sample.lengths for sample in samples])
        padded_lengths = padding.rounded_up(lengths, padding.sequence_multiple(args.context_parallel_size))
        rows = SampleLengths(padded_lengths, np.array([sample.media for sample in samples]))
        if shares_prefixes:
            rows.repeats = self._find_repeats()
        planner = Planner(rows, self.cost_model, self._first_epoch, settings.BALANCE_TOKENS.get(), args.padding_to)

        counts = []
        for step in self._steps:
            plan = planner.plan(step)
            items = step.ravel()
            by_rank = []
            for rank in range(args.data_parallel_size):
                by_rank.append([items[positions].tolist() for positions in plan.of_rank(rank)])
            by_turn = [list(turn) for turn in zip(*by_rank, strict=True)]
            counts.append(self._count_step(by_turn))
        return counts

    def _find_repeats(self) -> Repeats:
        """Describe the items' common prefixes for the planner, in the way in which the job finds them."""

        def read_sample(index: int) -> Row | None:
            sample = self._samples[index]
            if sample.media or not sample.token_ids:
                return None
            if len(sample.token_ids) == 1:
                return {'input_ids': sample.token_ids[0]}
            return {'chosen_input_ids': sample.token_ids[0], 'rejected_input_ids': sample.token_ids[1]}

        anchors = Anchors(read_sample, len(self._samples))
        of_samples = anchors.repeats(anchors.compare(range(len(self._samples))))
        return of_samples.select(np.array(self._items)[:, 0])

    def _draw_first_epoch(self) -> Array:
        """Return the items of the steps that begin in the first epoch, as [step, micro-batch, rank, item]."""
        from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler

        args = self._args
        longest_sequences = [max(self._samples[item[0]].lengths) for item in self._items]
        sampler = MegatronPretrainingRandomSampler(
            {'lengths': longest_sequences},
            total_samples=len(self._items),
            consumed_samples=0,
            micro_batch_size=args.micro_batch_size,
            data_parallel_rank=0,
            data_parallel_size=args.data_parallel_size,
            data_sharding=False,
            group_by_length=args.group_by_length,
        )
        return SamplerOrder(sampler, args.num_microbatches).first_steps(args.train_iters)

    def _count_step(self, step: list[list[list[int]]]) -> Counts:
        """Count a step whose items are given as [micro-batch, rank, item]."""
        counts = []
        for turn in step:
            counts.append([self._count_once(tuple(items)) for items in turn])
        return Counts(*np.array(counts, dtype=float).transpose(2, 0, 1))

    def _count_once(self, items: tuple[int, ...]) -> list[float]:
        """Count a micro-batch, unless it has been counted before. A pack can hold hundreds of samples."""
        if items not in self._counted:
            indices = itertools.chain.from_iterable(self._items[item] for item in items)
            self._counted[items] = self._count_micro_batch(list(indices))
        return self._counted[items]

    def _count_micro_batch(self, indices: list[int]) -> list[float]:
        """Return the fields of `Counts` for the micro-batch that holds these samples, padded as upstream pads it."""
        args = self._args
        samples = [self._samples[index] for index in indices]
        lengths = np.concatenate([sample.lengths for sample in samples])
        lengths = padding.rounded_up(lengths, padding.sequence_multiple(args.context_parallel_size))
        if args.padding_free:
            tokens = padding.rounded_up(lengths.sum(), args.padding_to)
        else:
            lengths[:] = padding.rounded_up(lengths.max(), args.padding_to)
            tokens = lengths.sum()
        supervised = sum(sample.supervised for sample in samples)
        attention = self.cost_model.arithmetic.attention(lengths.astype(float)).sum()
        return [tokens, self._count_repeated(indices), supervised, attention]

    def _count_repeated(self, indices: list[int]) -> float:
        """Count the tokens that repeat a prefix in the micro-batch that holds these samples."""
        if any(self._samples[index].media for index in indices):
            return 0

        # A measured sample that was drawn twice stands for two different samples, which would not repeat each other.
        # So the repeats are counted among the different samples, and then scaled to all tokens.
        sequences = []
        for index in set(indices):
            sequences += self._samples[index].token_ids
        if not sequences:
            return 0
        repeated = sum(prefixes.repeated_lengths(sequences, self._args.padding_to))
        all_tokens = sum(sum(self._samples[index].lengths) for index in indices)
        return repeated * all_tokens / sum(map(len, sequences))
