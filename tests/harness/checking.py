"""Run `swift-guard plan`, `rehearse` and `verify` in a process that has the stack imported."""

import contextlib
import io
import json
import os

from swift_guard.cli.main import main
from tests.harness.ranks import Job
from tests.harness.training import argv


def _printed(words, on_last_node=None):
    if on_last_node and int(os.environ['NODE_RANK']) == int(os.environ['NNODES']) - 1:
        on_last_node()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(words), output.getvalue()


def command(flags, nodes=1, ranks=1):
    kind = 'rlhf' if 'rlhf_type' in flags else 'sft'
    return [f'NNODES={nodes}', f'NPROC_PER_NODE={ranks}', 'megatron', kind, *argv(flags)]


def swift_guard(*words, env=None, setup=None):
    """The exit code and the output."""
    return Job(_printed, [str(word) for word in words], setup, env=env).wait(timeout=600).succeeded().results[0]


def _record(code, output):
    found = json.loads(output)
    assert (code, found['format_version']) == (0 if found['ok'] else 3 if 'not_checked' in found else 1, 1)
    return found


def report_of(words, setup=None, env=None):
    return _record(*swift_guard(words[0], '--json', *words[1:], env=env, setup=setup))


def report(mode, flags, *options, env=None, **sizes):
    return report_of([mode, *options, *command(flags, **sizes)], env=env)


def verify(flags, on_node_1=None, *, nodes=2, ranks=1, **options):
    """Node 0's record. Every node has the same checks and the same verdict."""
    words = ['verify', '--json', *command(flags, nodes, ranks)]
    job = Job(_printed, words, on_node_1, nodes=nodes, **options).wait(timeout=900).succeeded()
    first, *others = (_record(*result) for result in job.results)
    assert all((each['ok'], each.get('checks')) == (first['ok'], first.get('checks')) for each in others), job.results
    return first


def details(found, status='fault'):
    """The words of each check with that status."""
    own = [check for check in found['checks'] if check['status'] == status]
    return {each['name']: ' '.join(c['detail'] for c in own if c['name'] == each['name']) for each in own}
