"""Run `swift-guard plan` and `rehearse` in a process that has the stack imported."""

import contextlib
import io
import json

from swift_guard.cli.main import main
from tests.harness.ranks import Job
from tests.harness.training import argv


def _printed(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(words), output.getvalue()


def command(flags, nodes=1, ranks=1):
    kind = 'rlhf' if 'rlhf_type' in flags else 'sft'
    return [f'NNODES={nodes}', f'NPROC_PER_NODE={ranks}', 'megatron', kind, *argv(flags)]


def swift_guard(*words, env=None):
    """The exit code and the output."""
    return Job(_printed, [str(word) for word in words], env=env).wait(timeout=600).succeeded().results[0]


def report(mode, flags, *options, env=None, **sizes):
    code, output = swift_guard(mode, '--json', *options, *command(flags, **sizes), env=env)
    found = json.loads(output)
    assert (code, found['format_version']) == (0 if found['ok'] else 3 if 'not_checked' in found else 1, 1)
    return found
