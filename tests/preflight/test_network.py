"""`verify` warns if all links are far slower than the RDMA ports.

The sysfs folder and the measured rates are simulated. No test has seen a real InfiniBand adapter.
"""

import pytest

from swift_guard.preflight.verification import network

RANKS_PER_NODE = 8
ACTIVE = ('4: ACTIVE', '400 Gb/sec (4X NDR)')
DOWN = ('1: DOWN', '400 Gb/sec (4X NDR)')
UNKNOWN_RATE = ('4: ACTIVE', '')


def link_checks(folder, ports, link_rate):
    """Return the checks of two nodes that each have these ports, and whose links all reach this rate."""
    for index, (state, rate) in enumerate(ports):
        port = folder / f'mlx5_{index}/ports/1'
        port.mkdir(parents=True)
        (port / 'state').write_text(f'{state}\n')
        (port / 'rate').write_text(f'{rate}\n')

    rdma_rate = network.rdma_rate_per_rank(RANKS_PER_NODE, folder)
    rank_results = []
    for rank in range(2 * RANKS_PER_NODE):
        link = {'peer': (rank + RANKS_PER_NODE) % (2 * RANKS_PER_NODE), 'rate': link_rate}
        node = f'node {rank // RANKS_PER_NODE}'
        rank_results.append({'node': node, 'groups': [], 'links': [link], 'rdma_rate': rdma_rate})
    return list(network.make_checks(rank_results))


def test_a_fallback_to_tcp_on_every_link_is_named(tmp_path):
    (check,) = link_checks(tmp_path, [ACTIVE] * 8, link_rate=2e9)
    assert check.status == 'warning'
    assert 'reaches 2.0 GB/s, but the active InfiniBand or RoCE ports offer 50.0 GB/s per rank' in check.detail


@pytest.mark.parametrize(
    'ports, link_rate',
    [
        pytest.param([ACTIVE] * 8, 20e9, id='RDMA is in use'),
        pytest.param([ACTIVE], 2e9, id='eight ranks share one port'),
        pytest.param([DOWN] * 8, 2e9, id='the ports are down'),
        pytest.param([UNKNOWN_RATE] * 8, 2e9, id='the rate is unknown'),
        pytest.param([], 2e9, id='there is no adapter'),
    ],
)
def test_no_false_alarm(tmp_path, ports, link_rate):
    (check,) = link_checks(tmp_path / 'infiniband', ports, link_rate)
    assert check.status == 'ok'
