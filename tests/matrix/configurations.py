"""The configurations of the equivalence matrix: every pair of axis values that upstream allows."""

import itertools
import random
from functools import cache
from typing import NamedTuple

from swift_guard.patching import Versions

AXES = {
    'model': ('dense', 'tied', 'moe', 'hybrid-dense', 'hybrid', 'hybrid-mtp'),
    'method': ('sft', 'dpo'),
    'tuner': ('full', 'lora'),
    'tp': (1, 2),
    'sp': (False, True),
    'pp': ('none', 'even', 'uneven', 'virtual'),
    'dp': (1, 2),
    'cp': (1, 2),
    'ep': (1, 2),
    'etp': (1, 2),
    'batching': ('padding-free', 'padded', 'packing'),
    'recompute': ('none', 'selective', 'full'),
    'optimizer': ('distributed', 'plain', 'offload'),
}
FAMILIES = {
    'dense': 'qwen3',
    'tied': 'llama',
    'moe': 'qwen3_moe',
    'hybrid-dense': 'qwen3_5',
    'hybrid': 'qwen3_5_moe',
    'hybrid-mtp': 'qwen3_5_moe',
}
MAX_RANKS = 8
COUNT = 64
LINEAR_ATTENTION_HAS_CP = Versions('megatron-core', '0.18', '1').match()


class Configuration(NamedTuple):
    """One model, method and parallel layout. AXES lists the values of each field."""

    model: str = 'dense'
    method: str = 'sft'
    tuner: str = 'full'
    tp: int = 1
    sp: bool = False
    pp: str = 'none'
    dp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    batching: str = 'padding-free'
    recompute: str = 'none'
    optimizer: str = 'distributed'

    @property
    def ranks(self):
        return self.tp * self.cp * self.dp * (1 if self.pp == 'none' else 2)

    @property
    def averages_each_micro_batch(self):
        """Whether a loss is a mean per micro-batch, as MTP is in DPO. Compared runs must then group rows alike."""
        return (self.model, self.method) == ('hybrid-mtp', 'dpo')

    @property
    def on_one_rank(self):
        """The same job without any parallelism."""
        packed = self.averages_each_micro_batch and self.batching == 'packing'
        return Configuration(self.model, self.method, self.tuner, batching='packing' if packed else 'padding-free')

    def __str__(self):
        words = [self.model, self.method, self.tuner]
        words += [f'{axis}2' for axis in ('tp', 'dp', 'cp', 'ep', 'etp') if getattr(self, axis) == 2]
        words += ['sp'] * self.sp + [f'pp2-{self.pp}'] * (self.pp != 'none')
        words += [self.batching] + [f'recompute-{self.recompute}'] * (self.recompute != 'none') + [self.optimizer]
        return ' '.join(words)

    def is_allowed(self):
        """Return whether upstream accepts this configuration, and it needs at most MAX_RANKS ranks."""
        has_experts = self.model not in ('dense', 'tied', 'hybrid-dense')
        refusals = (
            self.ranks > MAX_RANKS,
            self.sp and self.tp == 1,
            not has_experts and self.ep * self.etp > 1,
            (self.tp * self.cp * self.dp) % (self.ep * self.etp),
            has_experts and self.tp > 1 and not self.sp,
            self.tuner == 'lora' and self.etp > 1,
            self.model.startswith('hybrid') and self.cp > 1 and not LINEAR_ATTENTION_HAS_CP,
        )
        return not any(refusals)

    def flags(self):
        """Return the flags that select this layout."""
        pipeline = {'pipeline_model_parallel_size': 2}
        return {
            'tensor_model_parallel_size': self.tp,
            'sequence_parallel': self.sp,
            'context_parallel_size': self.cp,
            'expert_model_parallel_size': self.ep,
            'expert_tensor_parallel_size': self.etp,
            'mtp_num_layers': 1 if self.model == 'hybrid-mtp' else None,
            'padding_free': self.batching != 'padded',
            'recompute_granularity': self.recompute,
            **({'recompute_method': 'uniform', 'recompute_num_layers': 1} if self.recompute == 'full' else {}),
            **{
                'none': {},
                'even': pipeline,
                'uneven': {**pipeline, 'decoder_first_pipeline_num_layers': 3},
                'virtual': {**pipeline, 'virtual_pipeline_model_parallel_size': 2},
            }[self.pp],
            **{
                'distributed': {},
                'plain': {'use_distributed_optimizer': False},
                'offload': {'optimizer_cpu_offload': True, 'optimizer_offload_fraction': 0.5},
            }[self.optimizer],
        }


def pairs(configuration):
    """Return every pair of axis values that this configuration has."""
    return set(itertools.combinations(enumerate(configuration), 2))


def allowed():
    """Return every configuration that is allowed."""
    everything = itertools.starmap(Configuration, itertools.product(*AXES.values()))
    return [each for each in everything if each.is_allowed()]


@cache
def covering():
    """Return configurations that together have every allowed pair of axis values.

    The choice is greedy and seeded. Once every pair is covered, random small configurations fill the list up to COUNT.
    """
    candidates = allowed()
    random.Random(0).shuffle(candidates)
    chosen, covered, pairs_of = [], set(), {candidate: pairs(candidate) for candidate in candidates}
    for least_gain in (78, 50, 35, 24, 16, 10, 6, 4, 2, 1):
        for candidate in candidates:
            if len(pairs_of[candidate] - covered) >= least_gain:
                chosen.append(candidate)
                covered |= pairs(candidate)
    small = (each for each in candidates if 1 < each.ranks <= 4 and each not in chosen)
    return sorted(chosen + list(itertools.islice(small, max(0, COUNT - len(chosen)))), key=str)
