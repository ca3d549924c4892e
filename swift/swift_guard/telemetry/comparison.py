"""Which ranks are slower than their peers, and why. One step says nothing, so a rank must be slow in most of many."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.log import spans
from swift_guard.telemetry.stopwatch import AROUND, BACKWARD, DATA, ENDS, KERNEL, LAYERS
from swift_guard.upstream import Array, Json, np

SIZES = ('micro_batches', 'positions', 'attention')
OUTSIDE = 'outside'
FIELDS = (*SIZES, DATA, OUTSIDE, AROUND, ENDS, LAYERS, KERNEL, BACKWARD)  # of a rank's step
MIN_STEPS, MAX_STEPS = 30, 40
MOST, NEARLY_ALL = 0.8, 0.95  # of the steps. Among many ranks, chance gives one more tokens in most
AMONG_PEERS, AMONG_OTHERS = 1.15, 1.25  # the second where less can be compared
REMEDIES = {
    'device': 'Check its device and host for throttling and other programs, or leave that node out.',
    'data': "Raise --dataloader_num_workers, or move that node's files to faster storage.",
    'lengths': 'Set SWIFT_GUARD_BALANCE=1, or pass --packing true.',
    'pipeline': 'Give that stage fewer layers, with --decoder_first_pipeline_num_layers or '
    '--decoder_last_pipeline_num_layers.',
}
_CAUSES = {
    'device': 'The cause is the device: it takes longer for the same work.',
    'data': 'The cause is the data loader: it waits for its batches.',
    'lengths': 'The cause is uneven lengths: it keeps getting more tokens.',
    'pipeline': 'The cause is an uneven pipeline split: its stage has more to do.',
}


class Place(NamedTuple):
    host: str
    stage: int
    team: int  # its ranks wait for each other in every layer
    layers: list[str]  # the kind of each


@dataclass
class Slow:
    ranks: list[int]  # several where they cannot be told apart
    factor: float
    cause: str

    def as_json(self, places: list[Place]) -> Json:
        first, hosts = self.ranks[0], ', '.join(list(dict.fromkeys(places[rank].host for rank in self.ranks))[:4])
        who = f'Rank {first} on {hosts} is' if len(self.ranks) == 1 else f'Ranks {spans(self.ranks)} on {hosts} are'
        message = f'{who} {self.factor:.2f} times as slow as the others. {_CAUSES[self.cause]}'
        facts = {'rank': first, 'ranks': self.ranks, 'host': places[first].host, 'factor': round(self.factor, 2)}
        return {**facts, 'cause': self.cause, 'message': message, 'remedy': REMEDIES[self.cause]}


def _against_the_usual(values: Array) -> Array:
    """[rank, step]. Of two, the faster is the usual one."""
    return values / np.sort(values, 0)[(len(values) - 1) // 2].clip(min=1e-9)


def _lasting(values: Array, least: float, share: float = MOST) -> Array:
    """Each one's factor, or 0 unless it is slower in most steps."""
    ratios = _against_the_usual(values)
    factors = np.median(ratios, 1)
    return factors * ((factors >= least) & ((ratios >= (1 + least) / 2).mean(1) >= share))


class Comparison:
    """`steps` is [rank, step, field]."""

    def __init__(self, steps: Array, places: list[Place]) -> None:
        self._steps, self._places = steps, places
        self._stages, self._teams = (np.array([getattr(place, name) for place in places]) for name in ('stage', 'team'))
        self.own, self.data = self._sum(OUTSIDE, AROUND, ENDS, LAYERS, KERNEL, BACKWARD), self._sum(DATA)
        self.expected, self._of_its_tokens = np.ones_like(self.own), np.ones_like(self.own)
        for stage in np.unique(self._stages):
            self._fit(self._stages == stage)

    def _sum(self, *names: str) -> Array:
        return self._steps[..., [FIELDS.index(name) for name in names]].sum(-1)

    def _fit(self, ranks: Array) -> None:
        """What a stage's ranks take for so many tokens. A team goes at the pace of the one that has most."""
        sizes, own = self._steps[ranks, :, : len(SIZES)], self.own[ranks]
        sizes, teams = sizes / sizes.mean((0, 1)).clip(min=1e-9), np.unique(self._teams[ranks], return_inverse=True)[1]
        np.maximum.at(most := np.zeros((teams.max() + 1, *sizes.shape[1:])), teams, sizes)
        weights = np.linalg.lstsq(most[teams].reshape(-1, len(SIZES)), own.ravel(), rcond=1e-6)[0]
        least = max(own.min(), 1e-9) / 2
        self.expected[ranks], self._of_its_tokens[ranks] = (
            (each @ weights).clip(min=least) for each in (most[teams], sizes)
        )

    def lost_to_lengths(self) -> float:
        """The share of the work's time that replicas spend waiting for the one with the most tokens."""
        work = self._of_its_tokens[self._stages == self._stages.max()]
        return float(1 - work.mean(0).sum() / work.max(0).sum())

    def _for_its_work(self, ranks: Array, *parts: str) -> tuple[Array, Array]:
        """Return the ranks' seconds in these parts of each step, and the seconds that their own tokens explain.

        The fit covers the whole pipeline stage. It minimises the relative error, so that a few long samples do not
        decide it.
        """
        seconds = self._sum(*parts)
        stage = self._stages == self._stages[ranks[0]]
        sizes = self._steps[..., : len(SIZES)]
        sizes = sizes / sizes[stage].mean((0, 1)).clip(min=1e-9)
        relative_sizes = sizes[stage] / seconds[stage].clip(min=1e-9)[..., None]
        rows = relative_sizes.reshape(-1, len(SIZES))
        weights = np.linalg.lstsq(rows, np.ones(len(rows)), rcond=1e-6)[0]
        least = max(seconds[stage].min() / 2, 1e-9)
        return seconds[ranks], (sizes[ranks] @ weights).clip(min=least)

    def _slowdown(self, ranks: Array, least: float, *parts: str) -> Array:
        """Return how many times longer each rank takes in these parts for the same work, or 0 if below `least`."""
        seconds, expected = self._for_its_work(ranks, *parts)
        return _lasting(seconds / expected, least)

    def _cost_between_steps(self, ranks: Array) -> Array:
        """Return the factor by which each rank's time between steps lengthens a step, or 0 if that is small."""
        outside = self._sum(OUTSIDE)[ranks]
        step = self.own[ranks].clip(min=1e-9)
        extra = outside - outside.min(0)
        return _lasting(1 + extra / (step - extra).clip(min=1e-9), AMONG_PEERS)

    def _cost_around_the_model(self, ranks: Array) -> Array:
        """Return the factor by which each rank's time around the model lengthens a forward pass, or 0 if small."""
        seconds, expected = self._for_its_work(ranks, AROUND)
        usual = expected * (seconds / expected).min(0)
        forward = self._sum(ENDS, LAYERS, KERNEL)[ranks] + usual
        return _lasting(1 + (seconds - usual) / forward.clip(min=1e-9), AMONG_PEERS)

    def _singled_out(self, ranks: Array, least: float) -> list[int]:
        """Find the slow ones among ranks that wait for each other, by the parts of a step in which they do not wait."""
        slow_kernel = self._slowdown(ranks, least, KERNEL) > 0
        slow_device = self._slowdown(ranks, least, AROUND, KERNEL) > 0
        slow_host = self._cost_between_steps(ranks) > 0
        return ranks[slow_kernel | slow_device | slow_host].tolist()

    def _cost_to_the_others(self, ranks: Array) -> dict[int, float]:
        """Return the factor by which each of these ranks holds up the others, or 0 if that is small."""
        kernel = self._slowdown(ranks, AMONG_PEERS, KERNEL)
        factors = np.max([kernel, self._cost_around_the_model(ranks), self._cost_between_steps(ranks)], 0)
        return dict(zip(ranks.tolist(), factors.tolist(), strict=True))

    def _within(self, ranks: Array) -> Iterator[Slow]:
        own, data, expected = self.own[ranks], self.data[ranks], self.expected[ranks]
        waits = 1 + data / own.clip(min=1e-9)
        factors = {'device': _lasting(own / expected, AMONG_PEERS), 'data': _lasting(waits, AMONG_PEERS)}
        factors['lengths'] = _lasting(self._of_its_tokens[ranks], AMONG_PEERS, NEARLY_ALL)
        teams = self._teams[ranks]
        for team in np.unique(teams[sum(factors.values()) > 0]):
            # A rank that waits for data makes its team seem slow.
            cause = next(each for each in ('data', 'device', 'lengths') if factors[each][teams == team].any())
            slow = ranks[(teams == team) & (factors[cause] > 0)].tolist()
            named = self._singled_out(ranks[teams == team], AMONG_PEERS) if cause == 'device' else []
            yield Slow(named or slow, factors[cause][teams == team].max(), cause)
        if len(set(teams)) == 1 < len(ranks) and not factors['data'].any():
            costs = self._cost_to_the_others(ranks)
            for rank in self._singled_out(ranks, AMONG_OTHERS):
                if costs[rank]:
                    yield Slow([rank], costs[rank], 'device')

    def _across(self, stages: list[Array]) -> Iterator[Slow]:
        def typical(values: Array) -> Array:
            return np.array([np.median(values[ranks], 0) for ranks in stages])

        layers = [sorted(self._places[ranks[0]].layers) for ranks in stages]
        # Without the embedding, the head and the backward pass, stages with the same layers have the same work.
        body, own, found = typical(self._sum(OUTSIDE, AROUND, LAYERS, KERNEL)), typical(self.own), False
        for kinds in {tuple(each) for each in layers}:
            alike = [index for index, each in enumerate(layers) if tuple(each) == kinds]
            for index, factor in zip(alike, _lasting(body[alike], (AMONG_PEERS + AMONG_OTHERS) / 2), strict=True):
                if factor:
                    found = True
                    yield Slow(
                        self._singled_out(stages[index], AMONG_PEERS) or stages[index].tolist(), factor, 'device'
                    )
        slowest = int((factors := _lasting(own, AMONG_OTHERS)).argmax())
        forward = typical(self._sum(AROUND, ENDS, LAYERS, KERNEL))[slowest].sum()
        a_layer = typical(self._sum(LAYERS, KERNEL))[slowest].sum() / max(forward, 1e-9) / max(1, len(layers[slowest]))
        gap = 1 - own.sum(1).min() / own[slowest].sum()
        if not found and factors[slowest] and len(layers[slowest]) > 1 and gap > 1.3 * a_layer > 0:  # moving one helps
            yield Slow(stages[slowest].tolist(), factors[slowest], 'pipeline')

    def slow(self) -> list[Slow]:
        if self.own.shape[1] < MIN_STEPS:
            return []
        stages = [np.flatnonzero(self._stages == stage) for stage in np.unique(self._stages)]
        found = [slow for ranks in stages for slow in self._within(ranks)]
        return found or list(self._across(stages) if len(stages) > 1 else ())
