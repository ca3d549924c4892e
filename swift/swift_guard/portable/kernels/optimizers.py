"""Implement Transformer Engine's `FusedAdam`, and the multi-tensor functions with which Megatron clips gradients.

The optimizer's state has the same names and dtypes as Transformer Engine's, so that each loads the other's checkpoints.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from swift_guard.upstream import Json, T

# About how many parameter elements one call of the Adam kernel updates. An fp32 copy of them takes 128 MiB.
_ELEMENTS_PER_BATCH = 2**25
_MAX_ROW_ELEMENTS = 1024  # how many squares `_sum_of_squares` adds in one running sum

FusedSGD = torch.optim.SGD


def multi_tensor_applier(operation: Callable[..., T], overflow: Tensor, tensors: object, *args: object) -> T:
    """Call one of the multi-tensor functions below. The native kernels' overflow buffer is not used."""
    return operation(tensors, *args)


def multi_tensor_l2norm(tensors: Sequence[Sequence[Tensor]], per_tensor: bool) -> tuple[Tensor, Tensor]:
    """Return the L2 norm of all tensors in `tensors[0]` together, with shape [1], and the norm of each of them."""
    gradients = tensors[0]
    if gradients[0].device.type == 'cuda':
        squares = torch.stack(torch._foreach_norm(list(gradients), dtype=torch.float32)).square()
    else:
        squares = torch.stack([_sum_of_squares(gradient) for gradient in gradients])
    total_norm = squares.sum(0, keepdim=True).sqrt()
    return total_norm, squares.sqrt()


def _sum_of_squares(tensor: Tensor) -> Tensor:
    """Return the sum of the squared elements, added row by row.

    On a CPU, `vector_norm` adds all elements in one running fp32 sum, which loses precision for a large tensor.
    """
    row_length = math.gcd(tensor.numel(), _MAX_ROW_ELEMENTS)
    rows = tensor.reshape(-1, row_length)
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square().sum()


def multi_tensor_scale(tensors: Sequence[Sequence[Tensor]], scale: float) -> None:
    """Multiply each tensor in `tensors[0]` by `scale`, and write the result to its counterpart in `tensors[1]`."""
    for source, destination in zip(*tensors, strict=True):
        torch.mul(source, scale, out=destination)


class FusedAdam(torch.optim.Optimizer):
    """Adam that computes in fp32, whichever dtypes its parameters and its state are stored in.

    A parameter's state has the moments `exp_avg` and `exp_avg_sq`. With `master_weights` it also has `master_param`,
    a more precise copy of the parameter. With `store_param_remainders`, the `master_param` of a bf16 parameter is only
    an int16 remainder: see `_split_master`. With `use_decoupled_grad`, the gradient is read from `decoupled_grad`.

    The step count is in the parameter group and not in the state, because Megatron saves it from there.
    """

    # The checkpoints of a run with optimizer offloading refer to this class by its module and name.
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
        self._state_dtypes = {'exp_avg': exp_avg_dtype, 'exp_avg_sq': exp_avg_sq_dtype}
        if master_weights:
            self._state_dtypes['master_param'] = master_weight_dtype

    def _stored_dtype(self, param: Tensor, state_name: str) -> torch.dtype:
        """Return the dtype in which this part of the parameter's state is stored."""
        if state_name == 'master_param' and self.store_param_remainders and param.dtype == torch.bfloat16:
            return torch.int16
        return self._state_dtypes[state_name]

    def initialize_state(self, param: Tensor) -> None:
        """Create the parameter's state: moments of zeros, and a master weight that equals the parameter."""
        state = self.state[param]
        for name in self._state_dtypes:
            state[name] = torch.zeros_like(param, dtype=self._stored_dtype(param, name))
        # A remainder stays zero, which already means that the master weight equals the parameter.
        if 'master_param' in state and state['master_param'].is_floating_point():
            state['master_param'].copy_(param.detach())

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """Return a part of the parameter's state in fp32, or a remainder in int16."""
        value = self.state[param][state_name]
        if value.is_floating_point():
            return value.float()
        return value

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store a part of the parameter's state, given in the dtype that `get_unscaled_state` returns."""
        stored_dtype = self._stored_dtype(param, state_name)
        expected_dtype = torch.float32 if stored_dtype.is_floating_point else stored_dtype
        if unscaled_state.dtype != expected_dtype:
            # Transformer Engine raises an AssertionError here too.
            raise AssertionError(f"Adam's {state_name} must be given as {expected_dtype}, not {unscaled_state.dtype}.")
        self.state[param][state_name] = unscaled_state.to(param.device, stored_dtype, copy=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, with every floating-point tensor in fp32."""
        saved = super().state_dict()
        params = self._all_params()

        unscaled = {}
        for index, state in saved['state'].items():
            unscaled[index] = {name: self.get_unscaled_state(params[index], name) for name in state}
        saved['state'] = unscaled
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, and store each tensor in the dtype that this optimizer is configured for."""
        # torch loads only the parameter groups. It would cast the state to each parameter's dtype, and so would round
        # the fp32 moments of a bf16 parameter.
        super().load_state_dict({**state_dict, 'state': {}})

        for saved_group, group in zip(state_dict['param_groups'], self.param_groups, strict=True):
            for index, param in zip(saved_group['params'], group['params'], strict=True):
                for name, value in state_dict['state'].get(index, {}).items():
                    if self._stored_dtype(param, name).is_floating_point:
                        value = value.float()
                    self.set_scaled_state(param, name, value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, including the decoupled ones."""
        super().zero_grad(set_to_none)
        if self.use_decoupled_grad:
            for param in self._all_params():
                param.decoupled_grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()

        for group in self.param_groups:
            group['step'] = group.get('step', 0) + 1
            for param in group['params']:
                if not self.state[param]:
                    self.initialize_state(param)
            params_with_grad = [param for param in group['params'] if self._gradient(param) is not None]
            for params in _split_into_batches(params_with_grad):
                self._update(params, group)
        return loss

    def _all_params(self) -> list[Any]:
        """Return the parameters of all groups, in the order in which a state dict numbers them."""
        params = []
        for group in self.param_groups:
            params += group['params']
        return params

    def _gradient(self, param: Tensor) -> Any:
        if self.use_decoupled_grad:
            return getattr(param, 'decoupled_grad', None)
        return param.grad

    def _stored_master(self, param: Tensor) -> Tensor:
        """Return the tensor that holds the parameter's master weight or its remainder. It may be the parameter."""
        # As in Transformer Engine, an fp32 parameter is updated directly, and its `master_param` stays unchanged.
        if param.dtype == torch.float32:
            return param
        return self.state[param].get('master_param', param)

    def _update(self, params: list[Tensor], group: Json) -> None:
        """Convert these parameters and their state to fp32, apply one Adam step, and store the results."""
        states = [self.state[param] for param in params]
        stored_masters = [self._stored_master(param) for param in params]

        masters = []
        for param, stored in zip(params, stored_masters, strict=True):
            if stored.is_floating_point():
                masters.append(stored.float())
            else:
                masters.append(_join_master(param, stored))
        exp_avgs = [state['exp_avg'].float() for state in states]
        exp_avg_sqs = [state['exp_avg_sq'].float() for state in states]
        grads = [self._gradient(param).float().contiguous() for param in params]

        _adam_step(masters, grads, exp_avgs, exp_avg_sqs, group, self.adam_w_mode)

        # For a tensor that is stored in fp32, `.float()` has returned that tensor itself, and the copy costs nothing.
        for state, exp_avg in zip(states, exp_avgs, strict=True):
            state['exp_avg'].copy_(exp_avg)
        for state, exp_avg_sq in zip(states, exp_avg_sqs, strict=True):
            state['exp_avg_sq'].copy_(exp_avg_sq)
        for param, stored, master in zip(params, stored_masters, masters, strict=True):
            if stored.is_floating_point():
                stored.copy_(master)
                param.copy_(master)
            else:
                _split_master(master, param, stored)


def _split_into_batches(params: list[Tensor]) -> list[list[Tensor]]:
    """Group the parameters, so that one kernel call updates many of them but their fp32 copies need little memory."""
    batches = defaultdict(list)
    elements_so_far = 0
    for param in params:
        elements_so_far += param.numel()
        batches[elements_so_far // _ELEMENTS_PER_BATCH].append(param)
    return list(batches.values())


def _adam_step(
    masters: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    group: Json,
    adam_w_mode: bool,
) -> None:
    """Apply one Adam step to fp32 tensors in place, with torch's fused kernel on the devices that have one."""
    from torch.optim.adam import adam

    device = masters[0].device
    fused = device.type in ('cpu', 'cuda')
    beta1, beta2 = group['betas']

    # torch takes one step count per tensor, and increments it itself. Only the fused kernel wants it on the device.
    step_device = device if fused else 'cpu'
    previous_steps = torch.full((len(masters),), group['step'] - 1.0, device=step_device).unbind()
    adam(
        params=masters,
        grads=grads,
        exp_avgs=exp_avgs,
        exp_avg_sqs=exp_avg_sqs,
        max_exp_avg_sqs=[],
        state_steps=list(previous_steps),
        foreach=False,
        fused=fused,
        lr=group['lr'],
        beta1=beta1,
        beta2=beta2,
        eps=group['eps'],
        weight_decay=group['weight_decay'],
        decoupled_weight_decay=adam_w_mode,
        amsgrad=False,
        maximize=False,
    )


def _split_master(master: Tensor, bf16_param: Tensor, remainder: Tensor) -> None:
    """Write an fp32 master weight into a bf16 parameter and an int16 remainder, which together hold it exactly.

    A bf16 number is the upper 16 bits of an fp32 number. The remainder is signed, because rounding may go up or down.
    """
    bits = master.view(torch.int32)
    upper_bits = (bits + 0x8000) >> 16  # adding half of the last bf16 digit rounds to the nearest value
    remainder.copy_(bits - (upper_bits << 16))
    bf16_param.view(torch.int16).copy_(upper_bits)


def _join_master(bf16_param: Tensor, remainder: Tensor) -> Tensor:
    """Return the fp32 master weight that `_split_master` has split."""
    bits = (bf16_param.view(torch.int16).int() << 16) + remainder.int()
    return bits.view(torch.float32)
