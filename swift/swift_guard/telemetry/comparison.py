"""Decide which ranks are slower than the others, and why.

The input is each rank's work and times in its latest steps. Single steps vary too much, so a rank is reported only if
it is slow in most of them. A rank with more tokens takes longer, so its time is first divided by the time that a
linear fit expects for its work.

Ranks that share layers through TP, CP or EP form a group. The members of a group wait for each other in every layer,
so they all show the time of the slowest member. They differ only in the parts of a step that contain no collective.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.log import spans
from swift_guard.telemetry.step_timer import AROUND_MODEL, ATTENTION_KERNEL, BACKWARD, DATA, EMBEDDING_AND_HEAD, LAYERS
from swift_guard.upstream import Array, Json, np

# What each rank reports for a step: the size of its work, and then seconds.
# The sizes and BETWEEN_STEPS are attributes of `meter.Counts`.
# The distinct positions are fewer than the positions only in a job that shares prefixes.
WORK_SIZES = ('micro_batches', 'positions', 'distinct_positions', 'attention')
BETWEEN_STEPS = 'between_steps'
FIELDS = (*WORK_SIZES, DATA, BETWEEN_STEPS, AROUND_MODEL, EMBEDDING_AND_HEAD, LAYERS, ATTENTION_KERNEL, BACKWARD)

# How many of the latest steps are compared.
MIN_STEPS = 30
MAX_STEPS = 40

# The fraction of those steps in which a rank must be slow.
MOST_STEPS = 0.8
# Uneven lengths need a higher fraction. Among many ranks, some rank gets more tokens in most steps by chance.
NEARLY_ALL_STEPS = 0.95

# How many times as long as the others a rank must take.
SLOW_FACTOR = 1.15
# The factor for less reliable comparisons: of small parts of a step, or of stages with different work.
CLEARLY_SLOW_FACTOR = 1.25
# The factor for comparing stages that have the same layers.
SLOW_STAGE_FACTOR = (SLOW_FACTOR + CLEARLY_SLOW_FACTOR) / 2
# Moving a layer is advised only if the slowest stage exceeds the fastest by the time of this many layers.
MIN_GAP_IN_LAYERS = 1.3

_MAX_HOSTS_NAMED = 4
_EPSILON = 1e-9  # the smallest divisor

# The keys of these two tables are the values of `cause` in the timeline and in the report.
_CAUSES = {
    'device': 'The cause is the device or its host: the same work takes longer there.',
    'data': 'The cause is the data loader, which delivers batches late.',
    'lengths': 'The cause is uneven sample lengths, which give it more tokens in nearly every step.',
    'pipeline': 'The cause is an uneven pipeline split, which gives its stage more work.',
}
REMEDIES = {
    'device': 'Check the device and its host for throttling and for other programs, or run the job without that node.',
    'data': "Raise --dataloader_num_workers, or move that node's files to faster storage.",
    'lengths': 'Set SWIFT_GUARD_BALANCE=1, or pass --packing true.',
    'pipeline': 'Give that stage fewer layers, with --decoder_first_pipeline_num_layers or '
    '--decoder_last_pipeline_num_layers.',
}


class RankInfo(NamedTuple):
    """Where a rank runs, and which part of the model it holds."""

    host: str
    stage: int
    group: int  # ranks with the same number wait for each other in every layer
    layers: list[str]  # the kind of each of the rank's layers


@dataclass
class SlowRanks:
    """One slow rank, or several ranks that cannot be told apart."""

    ranks: list[int]
    factor: float
    cause: str

    def as_json(self, rank_infos: list[RankInfo]) -> Json:
        """Return the fields of the timeline's `slow` event."""
        first_rank = self.ranks[0]
        hosts = list(dict.fromkeys(rank_infos[rank].host for rank in self.ranks))
        host_names = ', '.join(hosts[:_MAX_HOSTS_NAMED])
        if len(self.ranks) == 1:
            subject = f'Rank {first_rank} on {host_names} is'
        else:
            subject = f'Ranks {spans(self.ranks)} on {host_names} are'
        return {
            'rank': first_rank,
            'ranks': self.ranks,
            'host': rank_infos[first_rank].host,
            'factor': round(self.factor, 2),
            'cause': self.cause,
            'message': f'{subject} {self.factor:.2f} times as slow as the others. {_CAUSES[self.cause]}',
            'remedy': REMEDIES[self.cause],
        }


def _relative_to_median(values: Array) -> Array:
    """Divide each value of [rank, step] by the median over ranks. With two ranks, divide by the faster one's value."""
    median = np.sort(values, 0)[(len(values) - 1) // 2]
    return values / median.clip(min=_EPSILON)


def _persistent_factors(values: Array, min_factor: float, min_fraction: float = MOST_STEPS) -> Array:
    """Return each rank's median slowdown against the other ranks, or 0 for a rank that is not persistently slow.

    `values` is [rank, step]. A rank is persistently slow if its median slowdown reaches `min_factor`, and if it is at
    least halfway from 1 to that factor in `min_fraction` of the steps.
    """
    ratios = _relative_to_median(values)
    factors = np.median(ratios, 1)
    fraction_of_slow_steps = (ratios >= (1 + min_factor) / 2).mean(1)
    is_slow = (factors >= min_factor) & (fraction_of_slow_steps >= min_fraction)
    return np.where(is_slow, factors, 0.0)


def _median_by_stage(values: Array, stages: list[Array]) -> Array:
    """Reduce [rank, step] to [stage, step], by the median over each stage's ranks."""
    return np.array([np.median(values[ranks], 0) for ranks in stages])


class Comparison:
    """Compares all ranks over the same steps. `steps` is [rank, step, field], with the fields of `FIELDS`."""

    def __init__(self, steps: Array, rank_infos: list[RankInfo]) -> None:
        self._steps = steps
        self._rank_infos = rank_infos
        self._stages = np.array([info.stage for info in rank_infos])
        self._groups = np.array([info.group for info in rank_infos])

        # The arrays below are seconds, as [rank, step].
        self.work = self._seconds(BETWEEN_STEPS, AROUND_MODEL, EMBEDDING_AND_HEAD, LAYERS, ATTENTION_KERNEL, BACKWARD)
        self.data_wait = self._seconds(DATA)
        self._expected_in_group = np.ones_like(self.work)  # with the wait for the busiest member of the group
        self._expected_alone = np.ones_like(self.work)  # for the rank's own tokens
        for stage in np.unique(self._stages):
            self._fit_stage(self._stages == stage)

    def slow_ranks(self) -> list[SlowRanks]:
        """Return the slow ranks within each pipeline stage or, if there are none, the slow stages."""
        if self.work.shape[1] < MIN_STEPS:
            return []
        stages = [np.flatnonzero(self._stages == stage) for stage in np.unique(self._stages)]
        slow: list[SlowRanks] = []
        for ranks in stages:
            slow.extend(self._slow_within_stage(ranks))
        if slow or len(stages) == 1:
            return slow
        return list(self._stages_with_slow_devices(stages)) or self._overloaded_stage(stages)

    def lost_to_lengths(self) -> float:
        """Return the fraction of the working time in which replicas wait for the replica with the most tokens."""
        work = self._expected_alone[self._stages == self._stages.max()]
        return float(1 - work.mean(0).sum() / work.max(0).sum())

    def _seconds(self, *parts: str) -> Array:
        """Return the total seconds in these parts of a step (see step_timer.py), as [rank, step]."""
        columns = [FIELDS.index(part) for part in parts]
        return self._steps[..., columns].sum(-1)

    def _fit_stage(self, in_stage: Array) -> None:
        """Fit the times of one stage's ranks to the sizes of their work, and store the expected times."""
        seconds = self.work[in_stage]
        sizes = self._steps[in_stage, :, : len(WORK_SIZES)]
        sizes = sizes / sizes.mean((0, 1)).clip(min=_EPSILON)

        # Every member of a group takes as long as the member with the most work.
        _, group_of_rank = np.unique(self._groups[in_stage], return_inverse=True)
        largest_by_group = np.zeros((group_of_rank.max() + 1, *sizes.shape[1:]))
        np.maximum.at(largest_by_group, group_of_rank, sizes)
        group_sizes = largest_by_group[group_of_rank]

        coefficients = np.linalg.lstsq(group_sizes.reshape(-1, len(WORK_SIZES)), seconds.ravel(), rcond=1e-6)[0]
        floor = max(seconds.min(), _EPSILON) / 2  # a linear fit can predict zero or less
        self._expected_in_group[in_stage] = (group_sizes @ coefficients).clip(min=floor)
        self._expected_alone[in_stage] = (sizes @ coefficients).clip(min=floor)

    def _measured_and_expected(self, ranks: Array, *parts: str) -> tuple[Array, Array]:
        """Return the ranks' seconds in these parts of each step, and the seconds that their own tokens explain.

        The fit covers the entire pipeline stage. It minimises the relative error, so that a few long samples do not
        decide it.
        """
        seconds = self._seconds(*parts)
        in_stage = self._stages == self._stages[ranks[0]]
        sizes = self._steps[..., : len(WORK_SIZES)]
        sizes = sizes / sizes[in_stage].mean((0, 1)).clip(min=_EPSILON)

        sizes_per_second = sizes[in_stage] / seconds[in_stage].clip(min=_EPSILON)[..., None]
        equations = sizes_per_second.reshape(-1, len(WORK_SIZES))
        coefficients = np.linalg.lstsq(equations, np.ones(len(equations)), rcond=1e-6)[0]
        floor = max(seconds[in_stage].min() / 2, _EPSILON)
        return seconds[ranks], (sizes[ranks] @ coefficients).clip(min=floor)

    def _slowdown_in_parts(self, ranks: Array, min_factor: float, *parts: str) -> Array:
        """Return how many times longer each rank takes in these parts for the same work, or 0 if below `min_factor`."""
        seconds, expected = self._measured_and_expected(ranks, *parts)
        return _persistent_factors(seconds / expected, min_factor)

    def _slowdown_between_steps(self, ranks: Array) -> Array:
        """Return the factor by which each rank's time between steps lengthens a step, or 0 if that is small."""
        between_steps = self._seconds(BETWEEN_STEPS)[ranks]
        step = self.work[ranks].clip(min=_EPSILON)
        extra = between_steps - between_steps.min(0)
        return _persistent_factors(1 + extra / (step - extra).clip(min=_EPSILON), SLOW_FACTOR)

    def _slowdown_around_model(self, ranks: Array) -> Array:
        """Return the factor by which each rank's work outside the model lengthens `forward_step`, or 0 if small."""
        seconds, expected = self._measured_and_expected(ranks, AROUND_MODEL)
        at_best_speed = expected * (seconds / expected).min(0)
        forward = self._seconds(EMBEDDING_AND_HEAD, LAYERS, ATTENTION_KERNEL)[ranks] + at_best_speed
        return _persistent_factors(1 + (seconds - at_best_speed) / forward.clip(min=_EPSILON), SLOW_FACTOR)

    def _slow_members(self, ranks: Array, min_factor: float) -> list[int]:
        """Find the slow ones among ranks that wait for each other, by the parts of a step in which they do not wait."""
        slow_kernel = self._slowdown_in_parts(ranks, min_factor, ATTENTION_KERNEL) > 0
        slow_device = self._slowdown_in_parts(ranks, min_factor, AROUND_MODEL, ATTENTION_KERNEL) > 0
        slow_host = self._slowdown_between_steps(ranks) > 0
        return ranks[slow_kernel | slow_device | slow_host].tolist()

    def _slow_within_stage(self, ranks: Array) -> Iterator[SlowRanks]:
        """Yield the slow ranks of one pipeline stage, by comparing its TP, CP or EP groups with each other."""
        work = self.work[ranks]
        with_data_wait = 1 + self.data_wait[ranks] / work.clip(min=_EPSILON)
        # A group gets the first cause that applies. A rank that waits for data makes its group's devices seem slow.
        factors_by_cause = {
            'data': _persistent_factors(with_data_wait, SLOW_FACTOR),
            'device': _persistent_factors(work / self._expected_in_group[ranks], SLOW_FACTOR),
            'lengths': _persistent_factors(self._expected_alone[ranks], SLOW_FACTOR, NEARLY_ALL_STEPS),
        }
        groups = self._groups[ranks]
        is_slow = sum(factors_by_cause.values()) > 0
        for group in np.unique(groups[is_slow]):
            in_group = groups == group
            for cause, factors in factors_by_cause.items():
                if factors[in_group].any():
                    yield self._describe_slow_group(ranks[in_group], factors[in_group], cause)
                    break

        is_single_group = len(set(groups)) == 1
        if is_single_group and len(ranks) > 1 and not factors_by_cause['data'].any():
            yield from self._slow_within_single_group(ranks)

    def _describe_slow_group(self, members: Array, factors: Array, cause: str) -> SlowRanks:
        """Return the ranks that slow their TP, CP or EP group down, or all its slow ranks if none stands out."""
        slow = members[factors > 0].tolist()
        if cause == 'device':
            slow = self._slow_members(members, SLOW_FACTOR) or slow
        return SlowRanks(slow, factors.max(), cause)

    def _slow_within_single_group(self, ranks: Array) -> Iterator[SlowRanks]:
        """Yield the slow ranks of a pipeline stage that has only one TP, CP or EP group, by comparing its members."""
        slowdowns = [
            self._slowdown_in_parts(ranks, SLOW_FACTOR, ATTENTION_KERNEL),
            self._slowdown_around_model(ranks),
            self._slowdown_between_steps(ranks),
        ]
        factor_of_rank = dict(zip(ranks.tolist(), np.max(slowdowns, 0).tolist(), strict=True))
        for rank in self._slow_members(ranks, CLEARLY_SLOW_FACTOR):
            # A rank that is slow only in a tiny part of the step does not delay the others, and has the factor 0.
            if factor_of_rank[rank]:
                yield SlowRanks([rank], factor_of_rank[rank], 'device')

    def _stages_with_slow_devices(self, stages: list[Array]) -> Iterator[SlowRanks]:
        """Yield the ranks of each pipeline stage that is slower than other stages with the same kinds of layers."""
        # Without the embedding, the head and the backward pass, stages with the same layers have the same work.
        comparable = self._seconds(BETWEEN_STEPS, AROUND_MODEL, LAYERS, ATTENTION_KERNEL)
        seconds = _median_by_stage(comparable, stages)
        layers_by_stage = [tuple(sorted(self._rank_infos[ranks[0]].layers)) for ranks in stages]
        for layers in set(layers_by_stage):
            alike = [stage for stage, other_layers in enumerate(layers_by_stage) if other_layers == layers]
            factors = _persistent_factors(seconds[alike], SLOW_STAGE_FACTOR)
            for stage, factor in zip(alike, factors, strict=True):
                if factor:
                    ranks = stages[stage]
                    slow = self._slow_members(ranks, SLOW_FACTOR) or ranks.tolist()
                    yield SlowRanks(slow, factor, 'device')

    def _overloaded_stage(self, stages: list[Array]) -> list[SlowRanks]:
        """Return the slowest stage if moving one of its layers would help, and otherwise an empty list."""
        work = _median_by_stage(self.work, stages)
        factors = _persistent_factors(work, CLEARLY_SLOW_FACTOR)
        slowest = int(factors.argmax())
        layer_count = len(self._rank_infos[stages[slowest][0]].layers)
        if not factors[slowest] or layer_count <= 1:
            return []

        def total_seconds(*parts: str) -> float:
            return _median_by_stage(self._seconds(*parts), stages)[slowest].sum()

        # One layer and the gap to the fastest stage, both as fractions of the slowest stage's time.
        forward = total_seconds(AROUND_MODEL, EMBEDDING_AND_HEAD, LAYERS, ATTENTION_KERNEL)
        one_layer = total_seconds(LAYERS, ATTENTION_KERNEL) / max(forward, _EPSILON) / layer_count
        gap = 1 - work.sum(1).min() / work[slowest].sum()
        if one_layer > 0 and gap > MIN_GAP_IN_LAYERS * one_layer:
            return [SlowRanks(stages[slowest].tolist(), factors[slowest], 'pipeline')]
        return []
