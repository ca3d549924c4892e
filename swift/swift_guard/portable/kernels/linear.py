"""Tensor-parallel linear layers, with Transformer Engine's parameter names and marks.

Upstream changes `parallel_mode`, `sequence_parallel` and `return_layernorm_output` after construction,
so `forward` reads them each time.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from swift_guard.portable.kernels.experts import grouped_linear
from swift_guard.portable.kernels.module import CheckpointCompatibleModule
from swift_guard.portable.kernels.norm import norm_parameter, normalize
from swift_guard.portable.support import refuse
from swift_guard.upstream import Json, ProcessGroup


def _mark_sharded(parameter: Parameter, dim: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


class _ShardedWeights(CheckpointCompatibleModule):
    marks_its_parameters = True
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
        if requested := [name for name, value in native_options.items() if value]:
            refuse(f'The linear-layer option {requested[0]}')
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.parallel_mode = parallel_mode
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.in_features = self._local(in_features) if parallel_mode == 'row' else in_features
        self.out_features = self._local(out_features) if parallel_mode == 'column' else out_features
        self.use_bias = bias
        self.return_bias = return_bias
        self.ub_name = ub_name

        placement: Json = {'dtype': params_dtype, 'device': device}
        stream = (rng_tracker_name,) if rng_tracker_name else ()
        for suffix in suffixes:
            weight = Parameter(torch.empty(self.out_features, self.in_features, **placement))
            with get_rng_state_tracker().fork(*stream) if get_rng_state_tracker else nullcontext():
                (init_method or torch.nn.init.xavier_uniform_)(weight)
            if self.marks_its_parameters:  # even a replicated weight, as in Transformer Engine
                _mark_sharded(weight, dim=1 if parallel_mode == 'row' else 0)
            setattr(self, f'weight{suffix}', weight)
            setattr(self, f'bias{suffix}', self._new_bias(placement))

    def _local(self, features: int) -> int:
        if features % self.tp_size:
            raise ValueError(f'{features} features cannot be split over {self.tp_size} tensor-parallel ranks.')
        return features // self.tp_size

    def _new_bias(self, placement: dict[str, Any]) -> Tensor:
        if not self.use_bias:
            return torch.empty(0, **placement)
        bias = Parameter(torch.zeros(self.out_features, **placement))
        if self.marks_its_parameters and self.parallel_mode == 'column':
            _mark_sharded(bias, dim=0)
        elif self.marks_its_parameters and self.parallel_mode == 'row':
            vars(bias).update(sequence_parallel=self.sequence_parallel)
        return bias

    def _bias_to_add(self, suffix: str = '') -> Tensor | None:
        return getattr(self, f'bias{suffix}') if self.use_bias and not self.return_bias else None

    def _project(self, x: Tensor) -> Tensor:
        # Not at the top: Megatron imports this package while it is itself being imported.
        from megatron.core.tensor_parallel import mappings

        mode = self.parallel_mode if self.tp_size > 1 else None
        bias = self._bias_to_add()
        if mode == 'row':
            partial = F.linear(x, self.weight)
            if self.sequence_parallel:
                total = mappings.reduce_scatter_to_sequence_parallel_region(partial, group=self.tp_group)
            else:
                total = mappings.reduce_from_tensor_model_parallel_region(partial, group=self.tp_group)
            return total if bias is None else total + bias
        if mode == 'column' and self.sequence_parallel:
            x = mappings.gather_from_sequence_parallel_region(x, tensor_parallel_output_grad=True, group=self.tp_group)
        elif mode == 'column':
            x = mappings.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return F.linear(x, self.weight, bias)


class Linear(_ShardedWeights):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__([''], in_features, out_features, **options)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> object:
        output = self._project(x)
        return (output, self.bias) if self.return_bias else output


class LayerNormLinear(_ShardedWeights):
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

        def filled(value: float) -> Parameter:
            placement = {'dtype': self.weight.dtype, 'device': self.weight.device}
            return norm_parameter(in_features, value, self.sequence_parallel, **placement)

        self.layer_norm_weight = filled(0.0 if zero_centered_gamma else 1.0)
        self.layer_norm_bias = None if normalization == 'RMSNorm' else filled(0.0)
        # Megatron lays out saved optimizer state in parameter order, and Transformer Engine has the norm first.
        for name in ('weight', 'bias'):
            if name in self._parameters:
                self._parameters[name] = self._parameters.pop(name)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> object:
        normalized = normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        outputs = [self._project(normalized)]
        if self.return_bias:
            outputs.append(self.bias)
        if self.return_layernorm_output:
            outputs.append(normalized)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


class GroupedLinear(_ShardedWeights):
    """One matrix an expert. Megatron's token dispatcher does all the communication."""

    marks_its_parameters = False  # as in Transformer Engine from 2.13 on
    # Megatron consults these when it saves.
    fp8 = fp8_calibration = False
    fp8_meta = {'fp8_checkpoint': False}

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__([str(expert) for expert in range(num_gemms)], in_features, out_features, **options)
        self.num_gemms = num_gemms

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls this on every load. Without FP8 there is no metadata."""

    def forward(self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None) -> object:
        experts = [str(expert) for expert in range(self.num_gemms)]
        weights = [getattr(self, f'weight{expert}') for expert in experts]
        output = grouped_linear(x.reshape(-1, self.in_features), weights, m_splits)
        if self.use_bias and not self.return_bias:
            runs = zip(output.split(list(m_splits)), map(self._bias_to_add, experts), strict=True)
            output = torch.cat([run + bias for run, bias in runs])
        output = output.view(*x.shape[:-1], self.out_features)
        if self.return_bias:
            return output, [getattr(self, f'bias{expert}') for expert in experts]
        return output
