"""Run `swift-guard plan`, `rehearse`, `verify` and `data` in a fork that already has the Megatron stack imported."""

import contextlib
import io
import json
import os

from swift_guard.cli.main import main
from tests.harness.ranks import Job
from tests.harness.training import argv


def _run_and_capture(words, setup_last_node=None):
    """Run the `swift-guard` command in this process, and return its exit code and its stdout."""
    if setup_last_node and int(os.environ['NODE_RANK']) == int(os.environ['NNODES']) - 1:
        setup_last_node()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = main(words)
    return exit_code, output.getvalue()


def command(flags, nodes=1, ranks=1):
    """Return the words of the `megatron` command with these flags. `ranks` is the number of ranks per node."""
    subcommand = 'rlhf' if 'rlhf_type' in flags else 'sft'
    return [f'NNODES={nodes}', f'NPROC_PER_NODE={ranks}', 'megatron', subcommand, *argv(flags)]


def swift_guard(*words, env=None, setup=None):
    """Run `swift-guard WORDS...` after calling `setup` in the same process. Return the exit code and the stdout."""
    job = Job(_run_and_capture, [str(word) for word in words], setup, env=env)
    return job.wait(timeout=600).succeeded().results[0]


def unwrapped(output):
    """Return the output on one line, so that a test does not depend on where a message is wrapped."""
    return ' '.join(output.split())


def _parse_report(exit_code, output):
    """Return a JSON report, after checking that the exit code agrees with it."""
    parsed = json.loads(output)
    assert parsed['format_version'] == 1
    if parsed['ok']:
        assert exit_code == 0
    elif 'not_checked' in parsed:
        assert exit_code == 3
    else:
        assert exit_code == 1
    return parsed


def report_of(words, setup=None, env=None):
    """Return the JSON report of `swift-guard WORDS...`."""
    exit_code, output = swift_guard(words[0], '--json', *words[1:], env=env, setup=setup)
    return _parse_report(exit_code, output)


def report(mode, flags, *options, env=None, **sizes):
    """Return the JSON report of `plan` or `rehearse` for a job with these flags. `sizes` are `nodes` and `ranks`."""
    return report_of([mode, *options, *command(flags, **sizes)], env=env)


def verify(flags, setup_last_node=None, *, nodes=2, ranks=1, **options):
    """Run `verify` on several nodes. Check that all nodes reach the same result, and return the report of node 0."""
    words = ['verify', '--json', *command(flags, nodes, ranks)]
    job = Job(_run_and_capture, words, setup_last_node, nodes=nodes, **options).wait(timeout=900).succeeded()
    first, *others = [_parse_report(*result) for result in job.results]
    for other in others:
        assert other['ok'] == first['ok'], job.results
        assert other.get('checks') == first.get('checks'), job.results
    return first


def details(result, status='fault'):
    """Return the `detail` of a report's checks that have this status, by name. Checks of one name are joined."""
    by_name = {}
    for check in result['checks']:
        if check['status'] == status:
            by_name.setdefault(check['name'], []).append(check['detail'])
    return {name: ' '.join(texts) for name, texts in by_name.items()}
