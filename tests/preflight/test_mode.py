"""SWIFT_GUARD_MODE checks the jobs of a shell script in place of running them."""

import socket

import pytest

from tests.harness import ROOT, real_sizes
from tests.harness.nodes import Nodes, run_python
from tests.harness.ranks import in_process, run_ranks
from tests.harness.training import argv

# Each example script, with its model and the kind of its data.
EXAMPLES = {
    'qwen3_8b_dpo_8_npus.sh': ('Qwen3-8B', 'preferences'),
    'qwen3_5_moe_2_nodes.sh': ('Qwen3.5-35B-A3B', 'chat'),
    'qwen3_5_moe_4_nodes.sh': ('Qwen3.5-35B-A3B', 'chat'),
}


def check_example(script, mode, data, folder, **env):
    """Run an example script in this mode, and return its output.

    Check that the script neither connects to MASTER_PORT, where this test listens, nor writes into --output_dir.
    """
    model_name, rows = EXAMPLES[script]
    model = in_process(real_sizes.build, model_name, folder / 'model')
    command = ['bash', ROOT / 'examples' / script, *argv({**model, 'model': None, 'output_dir': folder / 'out'})]
    with socket.create_server(('127.0.0.1', 0)) as master:
        env.update(SWIFT_GUARD_MODE=mode, MODEL=model['model'], DATASET=data[rows], MASTER_PORT=master.getsockname()[1])
        output = Nodes(command, ranks=8, env=env).wait(900).succeeded().output
        master.setblocking(False)
        with pytest.raises(BlockingIOError):
            master.accept()
    assert not (folder / 'out').exists()
    return output


@pytest.mark.long
def test_a_script_is_planned_even_with_every_patch_off(data, tmp_path):
    output = check_example('qwen3_8b_dpo_8_npus.sh', 'plan', data, tmp_path, SWIFT_GUARD_DISABLE='all')
    assert 'The job fits in device memory (910B)' in output
    assert len(output.splitlines()) < 25, output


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
@pytest.mark.parametrize('mode, conclusion', [('plan', 'The job fits'), ('rehearse', 'The job runs')])
@pytest.mark.parametrize('script', EXAMPLES)
def test_the_reported_jobs(data, tmp_path, script, mode, conclusion):
    assert conclusion in check_example(script, mode, data, tmp_path)
