"""Check that the collectives of each process group are correct, and that no group and no link between nodes is slow.

All rates are in bytes per second.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from swift_guard.device import device_module, device_type, get_device
from swift_guard.preflight.checks import Check
from swift_guard.upstream import Json, ProcessGroup, Tensor, dist, mpu, torch

TIMED_REPEATS = 4  # after one run that sets up the connection
SLOW_FACTOR = 4  # a group or a link is slow if comparable ones are this many times as fast
MIN_RATE = 100e6  # anything below this is slow too. Gigabit Ethernet is faster
# Links this many times slower than the RDMA ports are probably on TCP. The margin allows for PCIe, and for ports that
# only serve storage.
RDMA_SLOW_FACTOR = 5
RDMA_FOLDER = Path('/sys/class/infiniband')  # Linux lists RoCE adapters here too

# The fp32 elements in a test message: 4 MiB on a CPU, and 64 MiB on an accelerator.
_CPU_ELEMENTS = 1 << 20
_ACCELERATOR_ELEMENTS = 16 << 20
_MAX_NAMED_NODES = 4  # in one message

# The global ranks that form a group, or the two ends of a link.
Members = tuple[int, ...]


def measure(ranks_per_node: int) -> Json:
    """Test each process group of this rank, and its links to the two neighbouring nodes. All ranks must call this."""
    elements = _CPU_ELEMENTS if device_type() == 'cpu' else _ACCELERATOR_ELEMENTS
    payload = torch.zeros(elements, device=get_device())
    receive_buffer = torch.zeros(elements, device=get_device())

    groups = []
    for name, group in _process_groups().items():
        wrong_collective = _find_wrong_collective(name, group, elements)
        # This is what each rank sends in a ring all-reduce. It makes groups of any size comparable with a link.
        sent_bytes = 2 * payload.nbytes * (1 - 1 / group.size())
        rate = _best_rate(partial(dist.all_reduce, payload, group=group), sent_bytes)
        first_rank = dist.get_process_group_ranks(group)[0]  # together with the name, this identifies the group
        groups.append({'name': name, 'first': first_rank, 'wrong': wrong_collective, 'rate': rate})

    links = []
    node, index_on_node = divmod(dist.get_rank(), ranks_per_node)
    for neighbour in _neighbour_nodes(node, dist.get_world_size() // ranks_per_node):
        peer = neighbour * ranks_per_node + index_on_node
        rate = _best_rate(partial(_exchange, payload, receive_buffer, peer), payload.nbytes)
        links.append({'peer': peer, 'rate': rate})

    # Only NCCL is expected to use the host's RDMA ports. Gloo always uses TCP, and an NPU has ports of its own.
    rdma_rate = 0.0
    if device_type() == 'cuda':
        rdma_rate = rdma_rate_per_rank(ranks_per_node, RDMA_FOLDER)
    return {'groups': groups, 'links': links, 'rdma_rate': rdma_rate}


def rdma_rate_per_rank(ranks_per_node: int, folder: Path) -> float:
    """Return the rate that this node's active RDMA ports offer to each rank, or 0 if it has none."""
    port_rates = []
    for port in folder.glob('*/ports/*'):
        try:
            state = (port / 'state').read_text().split()[-1]  # as in `4: ACTIVE`
            gigabits = float((port / 'rate').read_text().split()[0])  # as in `200 Gb/sec (4X HDR)`
        except (OSError, ValueError, IndexError):  # some drivers cannot tell a port's rate
            continue
        if state == 'ACTIVE':
            port_rates.append(gigabits * 1e9 / 8)
    if not port_rates:
        return 0.0
    # All ranks of a node measure their links at the same time, and each of them uses one port.
    return min(max(port_rates), sum(port_rates) / ranks_per_node)


def _process_groups() -> dict[str, ProcessGroup]:
    """Return this rank's groups that have more than one member. The order is the same on every rank."""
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


def _find_wrong_collective(group_name: str, group: ProcessGroup, elements: int) -> str | None:
    """Run each kind of collective once, and return the name of the first that gives a wrong result on this rank."""
    group_size = group.size()
    group_rank = group.rank()

    # The pattern has one row for each member. It holds small integers, whose sums are exact in any order.
    pattern = (torch.arange(elements // group_size * group_size) % 251).float().to(get_device()).view(group_size, -1)
    # Each member sends the pattern plus its own rank in the group, so a result shows where its parts came from.
    sent = pattern + group_rank
    sender_ranks = torch.arange(group_size).float().to(get_device())[:, None]
    expected_sum = pattern * group_size + sender_ranks.sum()

    reduced = sent.clone()
    scattered = torch.empty_like(pattern[0])
    gathered = torch.empty_like(pattern)
    dist.all_reduce(reduced, group=group)
    dist.reduce_scatter_tensor(scattered, sent.flatten().clone(), group=group)
    dist.all_gather_into_tensor(gathered.view(-1), sent[0].clone(), group=group)
    actual_and_expected = {
        'all-reduce': (reduced, expected_sum),
        'reduce-scatter': (scattered, expected_sum[group_rank]),
        'all-gather': (gathered, pattern[0] + sender_ranks),
    }
    if group_name == 'EP':
        exchanged = torch.empty_like(pattern)
        dist.all_to_all_single(exchanged, sent, group=group)
        actual_and_expected['all-to-all'] = (exchanged, pattern[group_rank] + sender_ranks)

    for collective, (actual, expected) in actual_and_expected.items():
        if not torch.equal(actual, expected):
            return collective
    return None


def _exchange(payload: Tensor, receive_buffer: Tensor, peer: int) -> None:
    """Send to a peer and receive from it at the same time."""
    operations = [dist.P2POp(dist.isend, payload, peer), dist.P2POp(dist.irecv, receive_buffer, peer)]
    for request in dist.batch_isend_irecv(operations):
        request.wait()


def _best_rate(transfer: Callable[[], object], transferred_bytes: float) -> float:
    """Time a transfer several times, and return the best rate. The first run also waits for the peers to arrive."""
    best_seconds = float('inf')
    for _ in range(1 + TIMED_REPEATS):
        device_module().synchronize()
        start = time.perf_counter()
        transfer()
        device_module().synchronize()
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return transferred_bytes / best_seconds


def _neighbour_nodes(node: int, node_count: int) -> list[int]:
    """Return the next and the previous node in a ring of all nodes.

    Even nodes start with the next node and odd nodes with the previous one, so both ends of a link are free together.
    """
    neighbours = [(node + 1) % node_count, (node - 1) % node_count]
    if node % 2 == 1:
        neighbours.reverse()
    return [neighbour for neighbour in dict.fromkeys(neighbours) if neighbour != node]


def make_checks(rank_results: list[Json]) -> Iterator[Check]:
    """Yield the checks `collectives` and `links`, from the results of all ranks in rank order."""
    yield from _check_groups(rank_results)
    yield from _check_links(rank_results)


@dataclass
class _Group:
    """One process group, put together from the results of its members."""

    name: str
    members: list[int] = field(default_factory=list)
    rate: float = float('inf')  # the all-reduce rate of its slowest member


def _check_groups(rank_results: list[Json]) -> Iterator[Check]:
    """Yield whether the collectives are correct, and a warning for the first kind of group that is slow."""
    groups: dict[tuple[str, int], _Group] = {}
    ranks_by_wrong_collective = defaultdict(list)
    for rank, rank_result in enumerate(rank_results):
        for result in rank_result['groups']:
            group = groups.setdefault((result['name'], result['first']), _Group(result['name']))
            group.members.append(rank)
            group.rate = min(group.rate, result['rate'])
            if result['wrong']:
                ranks_by_wrong_collective[f'{result["wrong"]} in the {result["name"]} group'].append(rank)

    if ranks_by_wrong_collective:
        collective, ranks = next(iter(ranks_by_wrong_collective.items()))
        yield Check(
            'collectives',
            'fault',
            f'The {collective} gives wrong numbers on {_name_nodes(_nodes_of(ranks, rank_results))}. The first '
            f'affected rank is {ranks[0]}. Check the hardware and the communication library there.',
        )
    elif groups:
        slowest_rates: dict[str, float] = {}
        for group in groups.values():
            slowest_rates[group.name] = min(group.rate, slowest_rates.get(group.name, group.rate))
        rates = ', '.join(f'{name} {_format_rate(rate)}' for name, rate in slowest_rates.items())
        yield Check(
            'collectives', 'ok', f'The results are correct in all {len(groups)} process groups. All-reduce: {rates}.'
        )

    slow_group_warning = _find_slow_group(groups.values(), rank_results)
    if slow_group_warning:
        yield slow_group_warning


def _find_slow_group(groups: Iterable[_Group], rank_results: list[Json]) -> Check | None:
    """Return a warning for the first slow group. One is enough, because larger groups pass through the same nodes."""
    # A group is compared with the groups of the same name that span the same number of nodes.
    comparable_rates: dict[tuple[str, int], dict[Members, float]] = defaultdict(dict)
    for group in groups:
        node_count = len(_nodes_of(group.members, rank_results))
        comparable_rates[group.name, node_count][tuple(group.members)] = group.rate

    for (name, _), rates in comparable_rates.items():
        slow_groups = _slow_members(rates)
        if slow_groups:
            nodes = _name_nodes(_nodes_of(slow_groups[0], rank_results))
            return Check(
                'collectives',
                'warning',
                f'The {name} group on {nodes} is slow: {_describe_slowest(rates)}. '
                'Check the connections between those devices.',
            )
    return None


def _check_links(rank_results: list[Json]) -> Iterator[Check]:
    """Yield whether the links between nodes are fast enough. Yield nothing for a job on one node."""
    rates: dict[Members, float] = {}
    for rank, rank_result in enumerate(rank_results):
        for link in rank_result['links']:
            if rank < link['peer']:  # both ends have measured the link, and one result is enough
                rates[rank, link['peer']] = link['rate']
    if not rates:
        return

    unused_rdma_warning = _find_unused_rdma(rates, rank_results)
    if unused_rdma_warning:
        yield unused_rdma_warning

    slow_links = _slow_members(rates)
    if not slow_links:
        if not unused_rdma_warning:
            slowest = _format_rate(min(rates.values()))
            yield Check('links', 'ok', f'The slowest of {len(rates)} links between nodes reaches {slowest}.')
        return

    slow_node_pairs = list(dict.fromkeys(tuple(_nodes_of(link, rank_results)) for link in slow_links))
    slow_neighbour_counts: Counter[str] = Counter()
    for pair in slow_node_pairs:
        slow_neighbour_counts.update(pair)
    # If a node's links to both its neighbours are slow, the node itself is the cause, unless all links are slow.
    slow_nodes = [node for node, count in slow_neighbour_counts.items() if count > 1]
    if slow_nodes and len(slow_links) < len(rates):
        subject = f'The network of {_name_nodes(slow_nodes)}'
    else:
        subject = f'The link between {" and ".join(slow_node_pairs[0])}'

    first_rank, second_rank = slow_links[0]
    yield Check(
        'links',
        'warning',
        f'{subject} is slow: {_describe_slowest(rates)}. {len(slow_links)} of {len(rates)} links are slow, and the '
        f'slowest connects ranks {first_rank} and {second_rank}. '
        'Check the network adapter, the cable, and which network interface is in use.',
    )


def _find_unused_rdma(rates: dict[Members, float], rank_results: list[Json]) -> Check | None:
    """Return a warning if all links are far slower than the RDMA ports. Comparing the links cannot show that."""
    rdma_rate = min(rank_result['rdma_rate'] for rank_result in rank_results)
    fastest_rate = max(rates.values())
    if fastest_rate >= rdma_rate / RDMA_SLOW_FACTOR:
        return None
    return Check(
        'links',
        'warning',
        f'The fastest link between nodes reaches {_format_rate(fastest_rate)}, but the active InfiniBand or RoCE ports '
        f'offer {_format_rate(rdma_rate)} per rank. NCCL has probably fallen back to TCP. Run the job with '
        '`NCCL_DEBUG=INFO`, and look for `NET/Socket` in place of `NET/IB`. Then check `NCCL_IB_DISABLE` and '
        '`NCCL_IB_HCA`, and that the container has `/dev/infiniband` and libibverbs.',
    )


def _usual_rate(rates: dict[Members, float]) -> float:
    """Return the transfer rate that the fastest quarter of the links or groups reaches.

    The median is not used, because one slow node can slow down most links.
    """
    fastest_count = max(1, len(rates) // 4)
    return sorted(rates.values())[-fastest_count]


def _slow_members(rates: dict[Members, float]) -> list[Members]:
    """Return the groups or links that are slow, the slowest first."""
    threshold = max(_usual_rate(rates) / SLOW_FACTOR, MIN_RATE)
    slow = [members for members, rate in rates.items() if rate < threshold]
    return sorted(slow, key=rates.__getitem__)


def _describe_slowest(rates: dict[Members, float]) -> str:
    """Describe the lowest transfer rate, compared with the usual rate or with gigabit Ethernet."""
    slowest = _format_rate(min(rates.values()))
    usual_rate = _usual_rate(rates)
    if usual_rate >= MIN_RATE:
        return f'{slowest}, while others reach {_format_rate(usual_rate)}'
    return f'{slowest}, which is less than gigabit Ethernet'


def _format_rate(rate: float) -> str:
    if rate >= 1e9:
        return f'{rate / 1e9:.1f} GB/s'
    return f'{rate / 1e6:.3g} MB/s'


def _nodes_of(ranks: Iterable[int], rank_results: list[Json]) -> list[str]:
    """Return the names of the nodes on which these ranks run, without duplicates."""
    return list(dict.fromkeys(rank_results[rank]['node'] for rank in ranks))


def _name_nodes(nodes: list[str]) -> str:
    return ', '.join(nodes[:_MAX_NAMED_NODES])
