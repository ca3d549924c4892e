"""The `megatron` command explains a mistake in its command line before any rank starts."""

import contextlib
import io
import os
import sys

import pytest

from swift_guard.flags import usage
from tests.harness.ranks import in_process
from tests.harness.training import without

OFF = without('launcher-usage')


def megatron(*words):
    """Return the exit code or the type of the error, and the output. Instead of starting ranks, print STARTED."""
    from swift.cli._megatron.main import cli_main

    from swift_guard.supervision.launcher import command

    os.environ['NPROC_PER_NODE'] = '2'
    sys.argv[1:] = words
    printed = io.StringIO()
    command.run = lambda words, _, quiet: print('STARTED', 'torchrun' if '-m' in words else 'alone') or 0
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            cli_main()
    except SystemExit as error:
        return error.code, printed.getvalue()
    except Exception as error:
        return type(error).__name__, printed.getvalue()
    return 0, printed.getvalue()


@pytest.mark.parametrize(
    'words, unpatched_outcome, code, text',
    [
        ([], 'IndexError', 2, 'usage:'),
        (['--help'], 'KeyError', 0, 'usage:'),
        (['sfft'], 'KeyError', 2, "no command 'sfft'. Did you mean sft?"),
        (['sft', 'missing.yaml'], 'FileNotFoundError', 2, 'Cannot read missing.yaml'),
        (['sft', '--resume_from_checkpoint', 'a'], 0, 2, 'pass --mcore_model CHECKPOINT'),
        (['sft', '--learning_rate', '1'], 0, 2, 'Use --lr instead.'),
        (['sft', '--micro_bach_size', '1'], 0, 2, 'no flag --micro_bach_size. Did you mean --micro_batch_size?'),
    ],
)
def test_mistakes_are_explained_before_any_rank_starts(words, unpatched_outcome, code, text):
    assert in_process(megatron, *words, env=OFF)[0] == unpatched_outcome
    ended, printed = in_process(megatron, *words)
    assert ended == code
    assert text in printed
    assert 'STARTED' not in printed


def test_a_yaml_file_is_checked_too(tmp_path):
    (tmp_path / 'job.yaml').write_text('ENV: {A: 1}\nlr: 0.1\ntrain_iter5: 3\n')
    assert 'Did you mean --train_iters?' in in_process(megatron, 'rlhf', str(tmp_path / 'job.yaml'))[1]


@pytest.mark.parametrize(
    'words',
    [
        ['--micro-batch-size=1', '--global_batch', '2', '--system', '--- be brief'],
        ['--x', '--ignore_args_error', 'true'],
    ],
)
def test_what_upstream_accepts_is_started(words):
    assert 'STARTED torchrun' in in_process(megatron, 'sft', *words)[1]


def test_a_commands_help_is_printed_once():
    assert 'STARTED alone' in in_process(megatron, 'sft', '--help')[1]


def flags_by_source_and_by_parser():
    """Return, for each command, the flags that are read from the source and the flags of upstream's real parser."""
    import swift.megatron
    from swift.utils import utils

    result = {}
    for command, (class_name, _) in usage._COMMANDS.items():
        with utils._patch_get_type_hints():
            options = utils.HfArgumentParser([getattr(swift.megatron, class_name)])._option_string_actions
        result[command] = usage.known_flags(command), {usage.flag_name(option) for option in options}
    return result


def test_the_known_flags_equal_those_of_upstreams_parser():
    for by_source, by_parser in in_process(flags_by_source_and_by_parser).values():
        assert by_source == by_parser - {None, 'help'}
