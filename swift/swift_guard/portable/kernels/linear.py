"""Implement Transformer Engine's tensor-parallel linear layers, with the same parameter names, order and attributes.

A layer's `parallel_mode` says how its [out_features, in_features] weight is split over the tensor-parallel ranks:

    'column'    Each rank has a part of the output features.
    'row'       Each rank has a part of the input features, and the ranks' results are summed.
    None        Each rank has the full weight.

Upstream changes `parallel_mode`, `sequence_parallel` and `return_layernorm_output` after it has built a layer, so
`forward` must read them at each call.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from swift_guard.portable.kernels.experts import grouped_linear
from swift_guard.portable.kernels.module import CheckpointCompatibleModule
from swift_guard.portable.kernels.norm import initial_norm_weight, norm_parameter, normalize
from swift_guard.portable.support import refuse
from swift_guard.upstream import Json, ProcessGroup


class _LinearBase(CheckpointCompatibleModule):
    """The parameters and the tensor-parallel product that the three linear layers share.

    The layer gets a `weight{suffix}` and a `bias{suffix}` for each of `suffixes`. With `return_bias`, it does not add
    the bias but returns it, and the caller adds it.
    """

    # Whether the parameters get the attributes from which Megatron learns how they are split.
    sets_parallel_attributes = True
    weight: Parameter
    bias: Tensor

    def __init__(
        self,
        suffixes: Sequence[str],
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: Callable[[Tensor], object] | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        ub_name: str | None = None,
        **native_options: object,
    ) -> None:
        super().__init__()
        # Megatron passes many options of the native kernels, and leaves them off by default.
        for name, value in native_options.items():
            if value:
                refuse(f'The linear-layer option {name}')

        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.parallel_mode = parallel_mode
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.use_bias = bias
        self.return_bias = return_bias
        self.ub_name = ub_name

        if parallel_mode == 'row':
            in_features = self._features_per_rank(in_features)
        elif parallel_mode == 'column':
            out_features = self._features_per_rank(out_features)
        self.in_features = in_features
        self.out_features = out_features

        tensor_options: Json = {'dtype': params_dtype, 'device': device}
        initialize = init_method or torch.nn.init.xavier_uniform_
        for suffix in suffixes:
            weight = Parameter(torch.empty(self.out_features, self.in_features, **tensor_options))
            with _initialization_generator(get_rng_state_tracker, rng_tracker_name):
                initialize(weight)
            if self.sets_parallel_attributes:
                # Transformer Engine sets these attributes even on a weight that is not split.
                _set_tensor_parallel_attributes(weight, split_axis=1 if parallel_mode == 'row' else 0)
            setattr(self, f'weight{suffix}', weight)
            setattr(self, f'bias{suffix}', self._new_bias(tensor_options))

    def _features_per_rank(self, features: int) -> int:
        if features % self.tp_size != 0:
            raise ValueError(
                f'{features} features cannot be split evenly over {self.tp_size} tensor-parallel ranks. '
                f'Choose a tensor-parallel size that divides {features}.'
            )
        return features // self.tp_size

    def _new_bias(self, tensor_options: Json) -> Tensor:
        """Return a bias of zeros. A layer without a bias has an empty tensor instead, as in Transformer Engine."""
        if not self.use_bias:
            return torch.empty(0, **tensor_options)

        bias = Parameter(torch.zeros(self.out_features, **tensor_options))
        if self.sets_parallel_attributes:
            if self.parallel_mode == 'column':
                _set_tensor_parallel_attributes(bias, split_axis=0)
            elif self.parallel_mode == 'row':
                vars(bias).update(sequence_parallel=self.sequence_parallel)
        return bias

    def _adds_bias(self) -> bool:
        return self.use_bias and not self.return_bias

    def _project(self, x: Tensor) -> Tensor:
        """Apply the weight and the bias: [tokens, ..., in_features] in, [tokens, ..., out_features] out.

        Under sequence parallelism, a column-parallel layer gets this rank's tokens and returns those of all ranks.
        A row-parallel layer does the opposite.
        """
        # This import cannot be at the top, because Megatron imports this package while it is itself being imported.
        from megatron.core.tensor_parallel import mappings

        mode = self.parallel_mode if self.tp_size > 1 else None
        bias = self.bias if self._adds_bias() else None

        if mode == 'row':
            partial_sum = F.linear(x, self.weight)
            if self.sequence_parallel:
                total = mappings.reduce_scatter_to_sequence_parallel_region(partial_sum, group=self.tp_group)
            else:
                total = mappings.reduce_from_tensor_model_parallel_region(partial_sum, group=self.tp_group)
            # The bias is added after the sum over the ranks, so that it counts only once.
            if bias is None:
                return total
            return total + bias

        if mode == 'column' and self.sequence_parallel:
            x = mappings.gather_from_sequence_parallel_region(x, tensor_parallel_output_grad=True, group=self.tp_group)
        elif mode == 'column':
            # This changes nothing in the forward pass, and sums the ranks' gradients in the backward pass.
            x = mappings.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return F.linear(x, self.weight, bias)


class Linear(_LinearBase):
    """A tensor-parallel linear layer."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__([''], in_features, out_features, **options)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> object:
        """Return the output, or with `return_bias` a pair of the output and the bias."""
        output = self._project(x)
        if self.return_bias:
            return output, self.bias
        return output


class LayerNormLinear(_LinearBase):
    """A LayerNorm or RMSNorm, followed by a tensor-parallel linear layer."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        eps: float = 1e-5,
        normalization: str = 'LayerNorm',
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__([''], in_features, out_features, **options)
        self.eps = eps
        self.normalization = normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output

        tensor_options = {'dtype': self.weight.dtype, 'device': self.weight.device}
        initial_weight = initial_norm_weight(zero_centered_gamma)
        self.layer_norm_weight = norm_parameter(in_features, initial_weight, self.sequence_parallel, **tensor_options)
        self.layer_norm_bias: Parameter | None = None
        if normalization != 'RMSNorm':
            self.layer_norm_bias = norm_parameter(in_features, 0.0, self.sequence_parallel, **tensor_options)

        # Megatron saves the optimizer state in parameter order, and Transformer Engine has the norm's parameters first.
        # So move the linear layer's parameters to the end.
        for name in ('weight', 'bias'):
            if name in self._parameters:
                self._parameters[name] = self._parameters.pop(name)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> object:
        """Return the output. If the options ask for them, return a tuple with the bias and the norm's output too."""
        normalized = normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        outputs = [self._project(normalized)]
        if self.return_bias:
            outputs.append(self.bias)
        if self.return_layernorm_output:
            outputs.append(normalized)

        if len(outputs) == 1:
            return outputs[0]
        return tuple(outputs)


class GroupedLinear(_LinearBase):
    """The linear layers of `num_gemms` experts, whose parameters are `weight0`, `bias0`, `weight1` and so on.

    This layer does not communicate with other ranks. Megatron's token dispatcher does that.
    """

    sets_parallel_attributes = False  # as in Transformer Engine from 2.13 on

    # Megatron reads these when it saves a checkpoint.
    fp8 = False
    fp8_calibration = False
    fp8_meta = {'fp8_checkpoint': False}

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__([str(expert) for expert in range(num_gemms)], in_features, out_features, **options)
        self.num_gemms = num_gemms

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Do nothing. Megatron calls this whenever it loads a checkpoint, but without FP8 there is no metadata."""

    def forward(self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None) -> object:
        """Apply each expert to its tokens: [..., in_features] in, [..., out_features] out.

        The tokens are sorted by expert, and expert i has `m_splits[i]` of them. With `return_bias`, return a pair of
        the output and the experts' biases.
        """
        tokens = x.reshape(-1, self.in_features)
        output = grouped_linear(tokens, self._expert_parameters('weight'), m_splits)  # [tokens, out_features]
        if self._adds_bias():
            experts = zip(output.split(list(m_splits)), self._expert_parameters('bias'), strict=True)
            output = torch.cat([expert_output + bias for expert_output, bias in experts])

        output = output.view(*x.shape[:-1], self.out_features)
        if self.return_bias:
            return output, self._expert_parameters('bias')
        return output

    def _expert_parameters(self, name: str) -> list[Tensor]:
        """Return the `weight` or the `bias` of every expert."""
        return [getattr(self, f'{name}{expert}') for expert in range(self.num_gemms)]


def _set_tensor_parallel_attributes(parameter: Parameter, split_axis: int) -> None:
    """Tell Megatron that the parameter is split over the tensor-parallel ranks, and along which axis."""
    vars(parameter).update(tensor_model_parallel=True, partition_dim=split_axis, partition_stride=1)


def _initialization_generator(
    get_rng_state_tracker: Callable[[], Any] | None, generator_name: str | None
) -> AbstractContextManager[object]:
    """Return a context in which random numbers come from the generator that Megatron has chosen for this layer."""
    if not get_rng_state_tracker:
        return nullcontext()
    if generator_name:
        return get_rng_state_tracker().fork(generator_name)
    return get_rng_state_tracker().fork()
