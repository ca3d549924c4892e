"""Check that each device computes correctly: a matrix product, and attention with the job's kernel and head sizes."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import Probe
from swift_guard.attention.probe_child import find_wrong_numbers
from swift_guard.device import device_module, device_type, get_device, local_rank
from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, Pipeline, np, swift, torch

_MATRIX_SIZE = 256  # any sum of this many integers from -1 to 1 is exact, even in bf16
_MAX_NAMED_DEVICES = 4  # in one message
_PASSED = 'passed'  # the attention probe's status, which is used here for the matrix product too


class _AttentionResult(NamedTuple):
    status: str  # one of the statuses of the attention probe
    description: str  # the kernel's name if it passed, and otherwise what happened


def measure(pipeline: Pipeline, attention_backend: str) -> Json:
    """Test this rank's device. `attention_backend` is the value of the job's flag."""
    device_name = 'cpu' if device_type() == 'cpu' else device_module().get_device_name(local_rank())
    return {
        'device': device_name,
        'product': _test_matrix_product(pipeline.args.torch_dtype),
        'attention': _test_attention(pipeline, attention_backend),
    }


def _test_matrix_product(job_dtype: 'torch.dtype') -> str:
    """Multiply two matrices of small integers, in fp32 and in the job's dtype. Return `passed` or what was wrong."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, _MATRIX_SIZE, _MATRIX_SIZE))
    expected = left @ right
    for dtype in dict.fromkeys((torch.float32, job_dtype)):
        left_on_device = torch.from_numpy(left).to(dtype).to(get_device())
        right_on_device = torch.from_numpy(right).to(dtype).to(get_device())
        product = torch.matmul(left_on_device, right_on_device).float().cpu().numpy()
        wrong_entries = int((product != expected).sum())
        if wrong_entries:
            return f'a matrix product in {str(dtype).removeprefix("torch.")} has {wrong_entries:,} wrong entries'
    return _PASSED


def _test_attention(pipeline: Pipeline, requested_backend: str) -> _AttentionResult:
    """Run the attention probe with the head sizes of the job's model."""
    # Building Megatron's config may change these two objects, so it gets copies.
    args = copy.copy(pipeline.args)
    hf_config = copy.deepcopy(pipeline.template.config)
    model_config = swift.megatron.model.utils.get_mcore_model_config(args, hf_config)
    geometry = Geometry.from_config(model_config, packed=args.padding_free)

    if settings.portable_kernels() and not backends.native_te_loaded():
        wrong_numbers = find_wrong_numbers(geometry, get_device())
        if wrong_numbers:
            return _AttentionResult('failed', f'the portable kernel returned wrong numbers: {wrong_numbers}')
        return _AttentionResult(_PASSED, 'portable')

    if not backends.native_te_loaded() or backends.family(requested_backend) not in ('flash', 'fused', 'auto'):
        return _AttentionResult(
            'skipped',
            f'the {requested_backend} attention kernel was not probed by itself. '
            'Only a later check tests it, by comparing the gradients of a training step',
        )

    result = Probe(requested_backend, geometry, get_device()).result()
    if result['status'] == _PASSED:
        return _AttentionResult(_PASSED, result['backend'])
    return _AttentionResult(result['status'], f'the {result["backend"]} kernel {result["detail"]}')


def make_checks(rank_results: list[Json]) -> Iterator[Check]:
    """Yield the checks `devices` and `attention`, from the results of all ranks."""
    yield from _check_matrix_products(rank_results)
    yield from _check_attention(rank_results)


def _check_matrix_products(rank_results: list[Json]) -> Iterator[Check]:
    """Yield a fault for each kind of wrong product, or one `ok` if all products are exact."""
    ranks_by_problem = defaultdict(list)
    for rank in rank_results:
        if rank['product'] != _PASSED:
            ranks_by_problem[rank['product']].append(rank)

    if not ranks_by_problem:
        device_names = ', '.join(sorted({rank['device'] for rank in rank_results}))
        yield Check('devices', 'ok', f'A matrix product is exact on all {len(rank_results)} devices ({device_names}).')
    for problem, ranks in ranks_by_problem.items():
        yield Check('devices', 'fault', f'On {_name_devices(ranks)}, {problem}. Check the hardware and its driver.')


def _check_attention(rank_results: list[Json]) -> Iterator[Check]:
    """Yield a fault or a warning for each result other than `passed`, or one `ok` if one kernel passed everywhere."""
    ranks_by_result = defaultdict(list)
    for rank in rank_results:
        ranks_by_result[_AttentionResult(*rank['attention'])].append(rank)  # JSON has turned the result into a list

    for result, ranks in ranks_by_result.items():
        location = f'On {_name_devices(ranks)}'
        if result.status == 'failed':
            yield Check('attention', 'fault', f'{location}, {result.description}. Run `swift-guard doctor` there.')
        elif result.status != _PASSED:
            yield Check('attention', 'warning', f'{location}, {result.description}.')
        elif len(ranks) == len(rank_results):
            yield Check(
                'attention',
                'ok',
                f'The {result.description} kernel matches an fp32 reference on every device, forward and backward.',
            )


def _name_devices(ranks: list[Json]) -> str:
    names = [f'device {rank["local_rank"]} of {rank["node"]}' for rank in ranks]
    text = ', '.join(names[:_MAX_NAMED_DEVICES])
    if len(names) > _MAX_NAMED_DEVICES:
        text += f' and {len(names) - _MAX_NAMED_DEVICES} more'
    return text
