"""Each rank tries its own device: a matrix product, and attention with the job's kernel and head sizes."""

import copy
from collections import defaultdict
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import Probe
from swift_guard.attention.probe_child import find_wrong_numbers
from swift_guard.device import device_module, device_type, get_device, local_rank
from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, Pipeline, np, swift, torch

_SIZE = 256  # sums of so many numbers from -1 to 1 are exact in bf16
_PASSED = 'passed'


def _product(dtype: 'torch.dtype') -> str:
    left, right = np.random.default_rng(0).integers(-1, 2, (2, _SIZE, _SIZE))
    for kind in dict.fromkeys((torch.float32, dtype)):
        product = torch.matmul(*(torch.from_numpy(each).to(kind).to(get_device()) for each in (left, right)))
        if wrong := int((product.float().cpu().numpy() != left @ right).sum()):
            return f'a matrix product in {str(kind).removeprefix("torch.")} has {wrong:,} wrong entries'
    return _PASSED


def _attention(pipeline: Pipeline, requested: str) -> tuple[str, str]:
    """The probe's status, and its words."""
    args, hf_config = copy.copy(pipeline.args), copy.deepcopy(pipeline.template.config)
    geometry = Geometry.of(swift.megatron.model.utils.get_mcore_model_config(args, hf_config), packed=args.padding_free)
    if settings.portable_kernels() and not backends.native_te_loaded():
        wrong = find_wrong_numbers(geometry, get_device())
        return ('failed', f'the portable kernel returned wrong numbers: {wrong}') if wrong else (_PASSED, 'portable')
    if not backends.native_te_loaded() or backends.family(requested) not in ('flash', 'fused', 'auto'):
        return 'skipped', f'{requested} was not probed, and is judged by its gradients alone'
    result = Probe(requested, geometry, get_device()).result()
    return result['status'], result['backend'] + ('' if result['status'] == _PASSED else f' {result["detail"]}')


def examine(pipeline: Pipeline, attention_backend: str) -> Json:
    name = 'cpu' if device_type() == 'cpu' else device_module().get_device_name(local_rank())
    return {
        'device': name,
        'product': _product(pipeline.args.torch_dtype),
        'attention': _attention(pipeline, attention_backend),
    }


def _where(ranks: list[Json]) -> str:
    places = [f'device {rank["local_rank"]} of {rank["node"]}' for rank in ranks]
    return ', '.join(places[:4]) + (f' and {len(places) - 4} more' if places[4:] else '')


def judge(ranks: list[Json]) -> Iterator[Check]:
    products, probes = defaultdict(list), defaultdict(list)
    for rank in ranks:
        products[rank['product']].append(rank)
        probes[tuple(rank['attention'])].append(rank)
    kinds = ', '.join(sorted({rank['device'] for rank in ranks}))
    if list(products) == [_PASSED]:
        yield Check('devices', 'ok', f'a matrix product is exact on all {len(ranks)} ({kinds})')
    yield from (
        Check('devices', 'fault', f'On {_where(on)}, {words}') for words, on in products.items() if words != _PASSED
    )
    for (status, words), on in probes.items():
        if status != _PASSED:
            yield Check('attention', 'fault' if status == 'failed' else 'warning', f'On {_where(on)}, {words}')
        elif len(on) == len(ranks):
            yield Check('attention', 'ok', f'the {words} kernel matches fp32 on every device, forward and backward')
