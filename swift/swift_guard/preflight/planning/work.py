"""Model how long a job's forward and backward passes take on an accelerator, with some of the speed options on.

The model counts how often each part of the network runs, and on which tokens. One pass is as much work as that part's
forward pass. The balancer's cost model turns this work into time, with the waiting between ranks and pipeline stages.
Nothing here is measured. Start reading at `WorkModel.time`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.common.timing import TIME_PER_TOKEN, CostModel
from swift_guard.preflight.planning import memory
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.keeping import Keeping
from swift_guard.preflight.planning.simulation import Counts
from swift_guard.upstream import Array, np

# Attention's backward pass has the gradients of two inputs for each product, even if no weight is trained.
_ATTENTION_BACKWARD_PASSES = 2


@dataclass(frozen=True)
class Choice:
    """The speed options that are on, apart from balancing, which only changes how a step is split."""

    lean_head: bool = False
    precomputed_reference: bool = False
    shared_prefixes: bool = False
    keeping: Keeping | None = None


class Work(NamedTuple):
    """The work of each micro-batch of a step, as arrays of the shape [micro-batch, rank]."""

    layers: Array  # FLOPs, in the decoder's layers and in the MTP layers
    head: Array  # FLOPs
    layer_passes: Array  # how often a layer's kernels are launched, as a multiple of a forward pass
    expert_tokens: Array  # the tokens that go through the experts, summed over all passes


class WorkModel:
    """The work and the time of one job's steps."""

    def __init__(self, stages: list[Stage], cost_model: CostModel) -> None:
        self._stages = stages
        self._cost_model = cost_model
        self._flops = cost_model.arithmetic
        args = stages[0].args
        self._args = args

        # A linear layer's backward pass has the gradient of its input and, unless it is frozen, that of its weight.
        self._backward_passes = 2 if args.tuner_type == 'full' else 1
        self._passes_without_gradient = 0
        if args.rlhf_type in ('dpo', 'kto'):  # the reference model
            self._passes_without_gradient = 1
        if args.rlhf_type == 'kto' and args.calculate_KL:  # both models also run on the mismatched responses
            self._passes_without_gradient += 2

    def time(self, work: Work) -> float:
        """Return the time of a step that does this work, in the unit of the cost model."""
        cost_model = self._cost_model
        times = (work.layers + work.head) * TIME_PER_TOKEN / self._flops.token
        times += (work.layer_passes - 1) * cost_model.overhead  # the cost model adds the overhead of one pass itself
        return cost_model.step_time(times, work.expert_tokens)

    def training(self, step: Counts, choice: Choice) -> Work:
        """Return the work of a training step."""
        forward_only = self._passes_without_gradient
        if choice.precomputed_reference:
            forward_only = 0

        forward_passes = forward_only + 1 + self._recomputed_fraction(step, choice)
        head_passes = forward_only + 1 + self._backward_passes
        if choice.lean_head:
            head_passes += 1  # its backward pass computes the logits again
        return self._work(
            step,
            choice,
            layer_passes=forward_passes + self._backward_passes,
            attention_passes=forward_passes + _ATTENTION_BACKWARD_PASSES,
            head_passes=head_passes,
        )

    def precomputing(self, step: Counts, choice: Choice) -> Work:
        """Return the work of running only the reference model on a step's samples."""
        one_pass = np.ones_like(step.tokens)
        return self._work(step, choice, layer_passes=one_pass, attention_passes=one_pass, head_passes=1)

    def kept_fraction(self, step: Counts, choice: Choice) -> Array:
        """Return the fraction of its recomputed layers whose activations each micro-batch keeps."""
        if not choice.keeping:
            return np.zeros_like(step.tokens)

        # A recomputed layer repeats its exchanges, so peers keep as many layers as the one with the most tokens.
        peers = self._cost_model.layout.peers
        most_tokens = step.tokens.reshape(len(step.tokens), -1, peers).max(2).repeat(peers, axis=1)
        return choice.keeping.kept_fraction(most_tokens)

    def _recomputed_fraction(self, step: Counts, choice: Choice) -> Array:
        """Return the fraction of all layers that each micro-batch runs again in its backward pass."""
        recomputed_count = 0
        for stage in self._stages:
            for layers in stage.chunks:
                recomputed_count += len(memory.recomputed_layers(layers, self._args))
        by_the_flags = recomputed_count / self._stages[0].config.num_layers
        return by_the_flags * (1 - self.kept_fraction(step, choice))

    def _work(
        self, step: Counts, choice: Choice, layer_passes: Array, attention_passes: Array, head_passes: int
    ) -> Work:
        """Return the work of running each part of the network this many times."""
        flops = self._flops
        repeated = step.repeated if choice.shared_prefixes else 0
        in_head = flops.head * step.tokens - flops.shareable_head * repeated
        if choice.lean_head:
            in_head = flops.head * step.supervised

        in_weights = (flops.dense + flops.experts) * step.tokens - flops.shareable * repeated
        in_attention = flops.linear_attention * step.tokens + step.attention
        return Work(
            layers=layer_passes * in_weights + attention_passes * in_attention,
            head=head_passes * in_head,
            layer_passes=layer_passes,
            expert_tokens=layer_passes * (step.tokens - repeated),
        )
