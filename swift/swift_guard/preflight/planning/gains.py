"""Model how much faster each speed option would make a job on its own data, and all of them together.

Every speedup compares the job with the same job without any speed option. Start reading at `estimate`.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.preflight.planning import option_states
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.keeping import Keeping
from swift_guard.preflight.planning.lengths import Lengths
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.preflight.planning.option_states import States
from swift_guard.preflight.planning.simulation import Counts, Simulation
from swift_guard.preflight.planning.work import Choice, WorkModel
from swift_guard.upstream import Json

Options = Collection[settings.Setting[Any]]  # the speed options that are on


class Estimate(NamedTuple):
    report: Json  # the entry `speed` of plan's report
    head_fraction: float | None = None  # the output layer's share of the FLOPs, with the job's own settings


def without_figures(states: States, reason: str | None) -> Estimate:
    """Return a report that says only which options apply, and why no speedup was modelled."""
    options = {}
    for option, state in states.items():
        modelled_value = '1'
        if option is settings.KEEP_ACTIVATIONS:
            modelled_value = option.get() or 'auto'
        options[option.name] = {**state._asdict(), 'value': modelled_value, 'speedup': None}
    return Estimate({'options': options, 'together': None, 'as_set': None, 'not_modelled': reason})


def estimate(stages: list[Stage], data: Lengths, states: States, device_bytes: int, max_length: int) -> Estimate:
    """Return the modelled speedups of a job.

    The stages are set to the data's longest sample, and `max_length` is the longest sample that the flags allow.
    """
    args = stages[0].args
    if data.rows < args.micro_batch_size * args.data_parallel_size:
        return without_figures(states, 'the data does not fill one micro-batch for each replica')

    report = without_figures(states, reason=None).report
    usable = [option for option, state in states.items() if not state.obstacle]
    with_fast = [option for option, state in states.items() if state.with_fast]
    turned_on = [option for option, state in states.items() if state.on]
    job = _ModelledJob(stages, data, device_bytes, max_length)

    unaided_time = job.time([])
    for option in usable:
        entry = report['options'][option.name]
        entry['speedup'] = round(unaided_time / job.time([option]), 2)
        entry.update(job.explain(option))
    report['together'] = round(unaided_time / job.time(with_fast), 2)
    report['as_set'] = round(unaided_time / job.time(turned_on), 2)
    return Estimate(report, job.head_fraction(turned_on))


class _ModelledJob:
    """One job on its own data, which can be timed with any of the speed options on."""

    def __init__(self, stages: list[Stage], data: Lengths, device_bytes: int, max_length: int) -> None:
        self._stages = stages
        self._data = data
        self._max_length = max_length
        self._device_bytes = device_bytes
        self._simulation = Simulation(stages[0], data)
        self._model = WorkModel(stages, self._simulation.cost_model)
        self._original_steps = self._simulation.original_steps()
        self._balanced_steps: dict[bool, list[Counts]] = {}  # by whether prefixes are shared

    def time(self, options: Options) -> float:
        """Return the time of the simulated steps, with their share of what is done before training."""
        model = self._model
        choice = self._choice(options)
        time = sum(model.time(model.training(step, choice)) for step in self._steps(options))
        if choice.precomputed_reference:
            # The reference runs once on each pair, in the micro-batches of a job that is not balanced.
            reference_time = sum(model.time(model.precomputing(step, choice)) for step in self._original_steps)
            time += reference_time / self._uses_per_precomputed_pair()
        return time

    def head_fraction(self, options: Options) -> float:
        """Return the output layer's share of all FLOPs of training."""
        choice = self._choice(options)
        works = [self._model.training(step, choice) for step in self._steps(options)]
        head_flops = sum(work.head.sum() for work in works)
        layer_flops = sum(work.layers.sum() for work in works)
        return float(head_flops / (head_flops + layer_flops))

    def explain(self, option: settings.Setting[Any]) -> Json:
        """Return the figures of the data and of the job that decide what this option gains on its own."""
        steps = self._original_steps
        if option is settings.LEAN_HEAD:
            return {'supervised_share': self._share_of_tokens([step.supervised for step in steps])}
        if option is settings.PRECOMPUTE_REFERENCE:
            return {'epochs': round(self._epochs(), 2)}
        if option is settings.SHARE_PREFIX:
            return {'repeated_share': self._share_of_tokens([step.repeated for step in steps])}
        if option is settings.KEEP_ACTIVATIONS:
            choice = self._choice([option])
            kept_tokens = [step.tokens * self._model.kept_fraction(step, choice) for step in steps]
            kept_share = self._share_of_tokens(kept_tokens)
            # In a pipeline, `auto` leaves room for samples that this data does not have.
            is_auto_in_pipeline = len(self._stages) > 1 and not option_states.keep_bytes()
            allows_longer_samples = self._max_length > self._stages[0].args.seq_length
            limited_by_max_length = kept_share < 1 and is_auto_in_pipeline and allows_longer_samples
            return {'kept_share': kept_share, 'limited_by_max_length': limited_by_max_length}
        return {}

    def _share_of_tokens(self, tokens_by_step: list[Any]) -> float:
        """Return these tokens as a fraction of all tokens in the micro-batches of the original steps."""
        all_tokens = sum(step.tokens.sum() for step in self._original_steps)
        return round(float(sum(tokens.sum() for tokens in tokens_by_step) / all_tokens), 3)

    def _steps(self, options: Options) -> list[Counts]:
        """Return the simulated steps, split as in a job with these options."""
        if settings.BALANCE not in options:
            return self._original_steps
        shares_prefixes = settings.SHARE_PREFIX in options
        if shares_prefixes not in self._balanced_steps:
            self._balanced_steps[shares_prefixes] = self._simulation.balanced_steps(shares_prefixes)
        return self._balanced_steps[shares_prefixes]

    def _choice(self, options: Options) -> Choice:
        lean_head = settings.LEAN_HEAD in options
        precomputed_reference = settings.PRECOMPUTE_REFERENCE in options
        keeping = None
        if settings.KEEP_ACTIVATIONS in options:
            # `auto` also spends the memory that the other options free.
            memory_options = MemoryOptions(lean_head, precomputed_reference, option_states.keep_bytes())
            keeping = Keeping(self._stages, memory_options, self._device_bytes, self._max_length)
        return Choice(lean_head, precomputed_reference, settings.SHARE_PREFIX in options, keeping)

    def _epochs(self) -> float:
        """Return how many times the job trains on each sample."""
        args = self._stages[0].args
        samples_per_epoch: float = self._data.rows + self._data.replaced
        if args.packing:
            samples_per_epoch = min(self._data.rows, self._data.tokens / (args.packing_length or args.seq_length))
        return args.train_iters * args.global_batch_size / samples_per_epoch

    def _uses_per_precomputed_pair(self) -> float:
        """Return how often training uses a precomputed value.

        A job that ends within its first epoch precomputes only the pairs that it uses, unless it encodes them lazily.
        """
        if self._stages[0].args.lazy_tokenize:
            return self._epochs()
        return max(1, self._epochs())
