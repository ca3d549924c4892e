"""Adam with Transformer Engine's state layout, and the multi-tensor helpers around it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swift_guard.upstream import Json, T

BATCH_ELEMENTS = 1 << 25
FusedSGD = torch.optim.SGD


def multi_tensor_applier(operation: Callable[..., T], overflow: Tensor, tensors: object, *args: object) -> T:
    return operation(tensors, *args)


def _sum_of_squares(tensor: Tensor) -> Tensor:
    # By rows: on a CPU, vector_norm adds in one running fp32 sum, which drifts on large tensors.
    rows = tensor.reshape(-1, math.gcd(tensor.numel(), 1024))
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square().sum()


def multi_tensor_l2norm(tensors: Sequence[Sequence[Tensor]], per_tensor: bool) -> tuple[Tensor, Tensor]:
    if tensors[0][0].device.type == 'cuda':
        squares = torch.stack(torch._foreach_norm(list(tensors[0]), dtype=torch.float32)).square()
    else:
        squares = torch.stack([_sum_of_squares(tensor) for tensor in tensors[0]])
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt()


def multi_tensor_scale(tensors: Sequence[Sequence[Tensor]], scale: float) -> None:
    for source, destination in zip(*tensors, strict=True):
        torch.mul(source, scale, out=destination)


def _adam(masters: list[Tensor], grads: list[Tensor], moments: list[list[Tensor]], group: Json, adam_w: bool) -> None:
    """In place, on fp32 tensors, with torch's fused kernel where the device has one."""
    from torch.optim.adam import adam

    device, (beta1, beta2) = masters[0].device, group['betas']
    fused = device.type in ('cpu', 'cuda')
    # torch counts the step up by itself.
    steps = torch.full((len(masters),), group['step'] - 1.0, device=device if fused else 'cpu').unbind()
    options = {name: group[name] for name in ('lr', 'weight_decay', 'eps')}
    options.update(beta1=beta1, beta2=beta2, decoupled_weight_decay=adam_w, amsgrad=False, maximize=False)
    adam(masters, grads, moments[0], moments[1], [], list(steps), foreach=False, fused=fused, **options)


def _joined(rounded: Tensor, remainder: Tensor) -> Tensor:
    return ((rounded.view(torch.int16).int() << 16) + remainder.int()).view(torch.float32)


def _split_master(master: Tensor, rounded: Tensor, remainder: Tensor) -> None:
    """The bf16 parameter and a signed 16-bit remainder together hold the fp32 master exactly."""
    bits = master.view(torch.int32)
    high = (bits + 0x8000) >> 16
    remainder.copy_(bits - (high << 16))
    rounded.view(torch.int16).copy_(high)


def _in_batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Many to a kernel call, but not so many that their fp32 copies take much memory."""
    ends = itertools.accumulate(param.numel() for param in params)
    for _, batch in itertools.groupby(zip(params, ends, strict=True), lambda pair: pair[1] // BATCH_ELEMENTS):
        yield [param for param, _ in batch]


class FusedAdam(torch.optim.Optimizer):
    """The step count lives in the parameter group, which is where Megatron saves it from."""

    # Checkpoints of an offloaded run hold this class by name.
    __module__ = 'transformer_engine.pytorch.optimizers.fused_adam'

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        if master_weights and master_weight_dtype not in (torch.float32, torch.float16):
            raise RuntimeError(f'Master weights must be fp32 or fp16, not {master_weight_dtype}.')
        defaults = {'lr': lr, 'bias_correction': True, 'betas': betas, 'eps': eps, 'weight_decay': weight_decay}
        super().__init__(params, defaults)
        self.adam_w_mode = adam_w_mode
        self.use_decoupled_grad = use_decoupled_grad
        self.store_param_remainders = store_param_remainders and master_weights and master_weight_dtype == torch.float32
        self._dtypes = {'exp_avg': exp_avg_dtype, 'exp_avg_sq': exp_avg_sq_dtype}
        if master_weights:
            self._dtypes['master_param'] = master_weight_dtype

    def _dtype(self, param: Tensor, name: str) -> torch.dtype:
        as_remainder = name == 'master_param' and self.store_param_remainders and param.dtype == torch.bfloat16
        return torch.int16 if as_remainder else self._dtypes[name]

    def initialize_state(self, param: Tensor) -> None:
        state = self.state[param]
        for name in self._dtypes:
            state[name] = torch.zeros_like(param, dtype=self._dtype(param, name))
        if 'master_param' in state and state['master_param'].is_floating_point():
            state['master_param'].copy_(param.detach())

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        value = self.state[param][state_name]
        return value.float() if value.is_floating_point() else value

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        stored = self._dtype(param, state_name)
        if unscaled_state.dtype != (expected := torch.float32 if stored.is_floating_point else stored):
            # The kind of error that Transformer Engine raises.
            raise AssertionError(f"Adam's {state_name} must be given as {expected}, not {unscaled_state.dtype}.")
        self.state[param][state_name] = unscaled_state.to(param.device, stored, copy=True)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        params = [param for group in self.param_groups for param in group['params']]
        saved['state'] = {
            index: {name: self.get_unscaled_state(params[index], name) for name in state}
            for index, state in saved['state'].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the state to each parameter's dtype, which loses the fp32 moments of a bf16 one.
        super().load_state_dict({**state_dict, 'state': {}})
        for saved_group, group in zip(state_dict['param_groups'], self.param_groups, strict=True):
            for index, param in zip(saved_group['params'], group['params'], strict=True):
                for name, value in state_dict['state'].get(index, {}).items():
                    widen = self._dtype(param, name).is_floating_point
                    self.set_scaled_state(param, name, value.float() if widen else value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.use_decoupled_grad:
            for group in self.param_groups:
                for param in group['params']:
                    param.decoupled_grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group['step'] = group.get('step', 0) + 1
            for param in group['params']:
                if not self.state[param]:
                    self.initialize_state(param)
            for params in _in_batches([param for param in group['params'] if self._grad(param) is not None]):
                self._update(params, group)
        return loss

    def _grad(self, param: Tensor) -> Any:
        return getattr(param, 'decoupled_grad', None) if self.use_decoupled_grad else param.grad

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[param] for param in params]
        # As in Transformer Engine, an fp32 parameter is trained itself, and its master is left as it was.
        stored = [
            param if param.dtype == torch.float32 else state.get('master_param', param)
            for param, state in zip(params, states, strict=True)
        ]
        masters = [s.float() if s.is_floating_point() else _joined(p, s) for p, s in zip(params, stored, strict=True)]
        moments = {name: [state[name].float() for state in states] for name in ('exp_avg', 'exp_avg_sq')}
        grads = [self._grad(param).float().contiguous() for param in params]
        _adam(masters, grads, list(moments.values()), group, self.adam_w_mode)

        # These copies cost nothing where .float() returned the stored tensor itself.
        for name, values in moments.items():
            for state, value in zip(states, values, strict=True):
                state[name].copy_(value)
        for param, kept, master in zip(params, stored, masters, strict=True):
            if kept.is_floating_point():
                kept.copy_(master)
                param.copy_(master)
            else:
                _split_master(master, param, kept)
