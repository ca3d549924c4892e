"""A NaN is traced to the pipeline stage and the sample with which it began."""

import math
import os

from swift_guard.run import report
from tests.harness.training import train, without


def poison_rank_1():
    """Make rank 1 produce a NaN in the first micro-batch of step 2.

    With PP 2 and DP 2, rank 1 is the first stage of the second replica.
    """
    from swift.megatron.trainers.base import BaseMegatronTrainer

    setup = BaseMegatronTrainer.setup_model_training
    factors = iter([1, 1, math.nan, 1])

    def setup_and_poison(trainer):
        setup(trainer)
        if os.environ['RANK'] == '1':
            trainer.unwrapped_models[0].embedding.register_forward_hook(lambda _, __, output: output * next(factors))

    BaseMegatronTrainer.setup_model_training = setup_and_poison


def test_a_nan_is_traced_to_its_rank_and_sample(sft, tmp_path):
    flags = {**sft, 'pipeline_model_parallel_size': 2, 'micro_batch_size': 1}
    unpatched = train(flags, tmp_path / 'unpatched', poison_rank_1, ranks=2, nodes=2, env=without('nan-origin'))
    assert all('found NaN in local grad norm' in unpatched.job.errors[rank] for rank in (1, 3))
    assert 'began' not in unpatched.job.output

    run = train(flags, tmp_path / 'patched', poison_rank_1, ranks=2, nodes=2)
    assert 'began on an earlier pipeline stage' in run.job.errors[3]
    failure = report.newest(run.output_dir)
    assert "not finite in step 2. The NaN or infinity began in this rank's forward pass" in failure['verdict']
    assert failure['cause']['rank'] == 1
    assert [line.split(' of ')[0] for line in failure['cause']['batch'].splitlines()] == ['  rows [5]']
