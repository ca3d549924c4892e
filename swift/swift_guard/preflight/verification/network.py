"""Whether each process group's collectives are right, and how fast they and the links between nodes are."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from swift_guard.device import device_module, device_type, get_device
from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, ProcessGroup, Tensor, dist, mpu, torch

REPEATS = 4
FAR_SLOWER = 4
LEAST_RATE = 100e6  # bytes a second. Gigabit Ethernet does better


def _groups() -> dict[str, ProcessGroup]:
    """In the same order on every rank."""
    groups = {
        'TP': mpu.get_tensor_model_parallel_group(),
        'PP': mpu.get_pipeline_model_parallel_group(),
        'CP': mpu.get_context_parallel_group(),
        'DP': mpu.get_data_parallel_group(with_context_parallel=True),
        'EP': mpu.get_expert_model_parallel_group(),
        'ETP': mpu.get_expert_tensor_parallel_group(),
        'expert DP': mpu.get_expert_data_parallel_group(),
        'world': dist.group.WORLD,
    }
    return {name: group for name, group in groups.items() if group and group.size() > 1}


def _pattern(size: int) -> Tensor:
    """Small whole numbers, whose sums are exact in any order."""
    return (torch.arange(size) % 251).float().to(get_device())


def _wrong_collective(name: str, group: ProcessGroup, elements: int) -> str | None:
    count, index = group.size(), group.rank()
    whole = _pattern(elements // count * count).view(count, -1)
    senders = torch.arange(count).float().to(get_device())[:, None]
    sums, own = whole * count + senders.sum(), whole + index
    reduced, scattered, gathered = own.clone(), torch.empty_like(whole[0]), torch.empty_like(whole)
    dist.all_reduce(reduced, group=group)
    dist.reduce_scatter_tensor(scattered, own.flatten().clone(), group=group)
    dist.all_gather_into_tensor(gathered.view(-1), own[0].clone(), group=group)
    results = {
        'all-reduce': (reduced, sums),
        'reduce-scatter': (scattered, sums[index]),
        'all-gather': (gathered, whole[0] + senders),
    }
    if name == 'EP':
        dist.all_to_all_single(dealt := torch.empty_like(whole), own, group=group)
        results['all-to-all'] = dealt, whole[index] + senders
    return next((collective for collective, (got, wanted) in results.items() if not torch.equal(got, wanted)), None)


def _rate(move: Callable[[], object], size: float) -> float:
    """The best of a few. The first also waits for the peers, and sets up the connection."""
    best = float('inf')
    for _ in range(1 + REPEATS):
        device_module().synchronize()
        start = time.perf_counter()
        move()
        device_module().synchronize()
        best = min(best, time.perf_counter() - start)
    return size / best


def _neighbours(node: int, nodes: int) -> list[int]:
    """Around a ring, in an order in which both ends of a link are free at once."""
    around = [(node + 1) % nodes, (node - 1) % nodes]
    return [other for other in dict.fromkeys(around if node % 2 == 0 else around[::-1]) if other != node]


def examine(ranks_per_node: int) -> Json:
    elements = (1 if device_type() == 'cpu' else 16) << 20
    payload, received = torch.zeros(elements, device=get_device()), torch.zeros(elements, device=get_device())
    groups, links = [], []
    for name, group in _groups().items():
        wrong = _wrong_collective(name, group, elements)
        # What each rank sends in a ring, so that groups of any size can be compared with a link.
        rate = _rate(lambda: dist.all_reduce(payload, group=group), 2 * payload.nbytes * (1 - 1 / group.size()))  # noqa: B023
        groups.append({'name': name, 'first': dist.get_process_group_ranks(group)[0], 'wrong': wrong, 'rate': rate})
    node, own_index = divmod(dist.get_rank(), ranks_per_node)

    def exchange(peer: int) -> None:
        for request in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, payload, peer), dist.P2POp(dist.irecv, received, peer)]
        ):
            request.wait()

    for other in _neighbours(node, dist.get_world_size() // ranks_per_node):
        peer = other * ranks_per_node + own_index
        links.append({'peer': peer, 'rate': _rate(lambda: exchange(peer), payload.nbytes)})  # noqa: B023
    return {'groups': groups, 'links': links}


def _speed(rate: float) -> str:
    return f'{rate / 1e9:.1f} GB/s' if rate >= 1e9 else f'{rate / 1e6:.3g} MB/s'


def _slow(rates: dict[tuple[int, ...], float]) -> tuple[list[tuple[int, ...]], str]:
    """The members of those that are slow, the slowest first, and by how much. One node can slow most of a few links."""
    usual = sorted(rates.values())[-max(1, len(rates) // 4)]
    slow = sorted(
        (each for each, rate in rates.items() if rate < max(usual / FAR_SLOWER, LEAST_RATE)), key=rates.__getitem__
    )
    against = f'where others reach {_speed(usual)}' if usual >= LEAST_RATE else 'less than gigabit Ethernet'
    return slow, f'{_speed(min(rates.values()))}, {against}'


def _nodes(members: tuple[int, ...], ranks: list[Json]) -> list[str]:
    return list(dict.fromkeys(ranks[member]['node'] for member in members))


def _judge_links(ranks: list[Json]) -> Iterator[Check]:
    rates: dict[tuple[int, ...], float] = {
        (index, link['peer']): link['rate']
        for index, rank in enumerate(ranks)
        for link in rank['links']
        if index < link['peer']
    }
    if not rates:
        return
    slow, how = _slow(rates)
    if not slow:
        yield Check('links', 'ok', f'{len(rates)} between nodes, the slowest with {_speed(min(rates.values()))}')
        return
    pairs = list(dict.fromkeys(tuple(_nodes(link, ranks)) for link in slow))
    counts = Counter(node for pair in pairs for node in pair)
    # A node whose links to both neighbours are slow is itself to blame, unless every link is.
    culprits = [node for node, count in counts.items() if count > 1] if len(slow) < len(rates) else []
    subject = f'The network of {", ".join(culprits[:4])}' if culprits else f'The link between {" and ".join(pairs[0])}'
    ends = f'ranks {slow[0][0]} and {slow[0][1]}; {len(slow)} of {len(rates)} links'
    yield Check(
        'links', 'warning', f'{subject} is slow: {how} ({ends}). Check its adapter and cable, and the interface in use'
    )


def _judge_groups(ranks: list[Json]) -> Iterator[Check]:
    members, rates, wrong = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, rank in enumerate(ranks):
        for group in rank['groups']:
            members[group['name'], group['first']].append(index)
            rates[group['name'], group['first']].append(group['rate'])
            if group['wrong']:
                wrong[f'{group["wrong"]} in the {group["name"]} group'].append(index)
    for what, seen_by in list(wrong.items())[:1]:
        where = ', '.join(_nodes(tuple(seen_by), ranks)[:4])
        yield Check('collectives', 'fault', f'The {what} gives wrong numbers on {where}, first on rank {seen_by[0]}')
    peers: dict[tuple[str, int], dict[tuple[int, ...], float]] = defaultdict(dict)  # groups that span as many nodes
    for key, held in members.items():
        peers[key[0], len(_nodes(tuple(held), ranks))][tuple(held)] = min(rates[key])
    if members and not wrong:
        slowest = {name: min(min(rates[key]) for key in rates if key[0] == name) for name, _ in peers}
        speeds = ', '.join(f'{name} {_speed(rate)}' for name, rate in slowest.items())
        yield Check('collectives', 'ok', f'the numbers are right in all {len(members)} groups. All-reduce: {speeds}')
    for (name, _), groups in peers.items():
        slow, how = _slow(groups)
        if slow:
            yield Check(
                'collectives', 'warning', f'The {name} group on {", ".join(_nodes(slow[0], ranks)[:4])} is slow: {how}'
            )
            return  # larger groups pass through the same nodes


def judge(ranks: list[Json]) -> Iterator[Check]:
    yield from _judge_groups(ranks)
    yield from _judge_links(ranks)
