"""SWIFT_GUARD_MODE checks the jobs of a shell script in place of running them."""

import socket

import pytest

from tests.harness import ROOT, console_samples, datasets, real_sizes
from tests.harness.nodes import Nodes, run_python
from tests.harness.ranks import in_process, run_ranks
from tests.harness.training import argv

# Each example script, with its model and a function that makes its rows.
EXAMPLES = {
    'qwen3_8b_dpo_8_npus.sh': ('Qwen3-8B', datasets.preference_rows),
    'qwen3_5_moe_2_nodes.sh': ('Qwen3.5-35B-A3B', datasets.chat_rows),
    'qwen3_5_moe_4_nodes.sh': ('Qwen3.5-35B-A3B', datasets.chat_rows),
}
# Each mode, with the conclusion that it must print.
MODES = {'plan': 'The job fits', 'rehearse': 'The job runs'}
ROWS = 200  # more than the largest --global_batch_size of the examples


def check_example(script, mode, folder, **env):
    """Run an example script in this mode, and return its output.

    Check that the script neither connects to MASTER_PORT, where this test listens, nor writes into --output_dir.
    """
    model_name, make_rows = EXAMPLES[script]
    dataset = datasets.write_jsonl(folder / 'train.jsonl', make_rows(ROWS))
    model = in_process(real_sizes.build, model_name, folder / 'model')
    command = ['bash', ROOT / 'examples' / script, *argv({**model, 'model': None, 'output_dir': folder / 'out'})]
    with socket.create_server(('127.0.0.1', 0)) as master:
        env.update(SWIFT_GUARD_MODE=mode, MODEL=model['model'], DATASET=dataset, MASTER_PORT=master.getsockname()[1])
        output = Nodes(command, ranks=8, env=env).wait(900).succeeded().output
        master.setblocking(False)
        with pytest.raises(BlockingIOError):
            master.accept()
    assert not (folder / 'out').exists()
    return output


@pytest.mark.long
def test_a_script_is_planned_even_with_every_patch_off(tmp_path):
    output = check_example('qwen3_8b_dpo_8_npus.sh', 'plan', tmp_path, SWIFT_GUARD_DISABLE='all')
    assert 'The job fits in device memory (910B)' in output
    assert len(output.splitlines()) < 35, output


def test_nothing_else_in_a_script_runs():
    assert 'is skipped' in Nodes(['megatron', 'export'], env={'SWIFT_GUARD_MODE': 'plan'}).wait().succeeded().output
    refused = run_python('import swift.megatron', env={'SWIFT_GUARD_MODE': 'rehearse'})
    assert 'SWIFT_GUARD_MODE=rehearse works through the `megatron` command' in refused.stderr


def train_without_megatron():
    from swift.trainers import Seq2SeqTrainer

    Seq2SeqTrainer.train(None)


def test_the_other_trainers_are_refused_too():
    (error,) = run_ranks(train_without_megatron, env={'SWIFT_GUARD_MODE': 'plan'}).errors
    assert 'SWIFT_GUARD_MODE=plan works through the `megatron` command' in error


@pytest.mark.long
@pytest.mark.parametrize('mode, conclusion', MODES.items())
@pytest.mark.parametrize('script', EXAMPLES)
def test_the_reported_jobs(tmp_path, script, mode, conclusion):
    output = check_example(script, mode, tmp_path)
    assert conclusion in output
    sample = console_samples.of(ROOT / 'docs/check-a-job.md').get(f'SWIFT_GUARD_MODE={mode} bash examples/{script}')
    if sample:
        assert console_samples.matches(sample, output), output


def test_the_manual_shows_only_jobs_that_are_checked_above():
    commands = {f'SWIFT_GUARD_MODE={mode} bash examples/{script}' for mode in MODES for script in EXAMPLES}
    shown = set(console_samples.of(ROOT / 'docs/check-a-job.md'))
    assert len(shown) == 2
    assert shown <= commands
