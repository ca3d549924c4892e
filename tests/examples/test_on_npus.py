"""Four simulated NPUs, with the real `transfer_to_npu`, ms-swift's own NPU patches and an imitation of MindSpeed."""

from tests.harness.fake_npu import ascend_path
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import train

LAYOUT = {
    'tensor_model_parallel_size': 2,
    'sequence_parallel': True,
    'expert_model_parallel_size': 2,
    'pipeline_model_parallel_size': 2,
}


def where_the_model_is():
    """Set up a job to report the devices of its parameters, and whether upstream's NPU patches have run."""
    import os

    from swift.megatron.trainers.base import BaseMegatronTrainer

    devices = set()
    finalize = BaseMegatronTrainer.finalize_training

    def look_and_finalize(trainer):
        devices.update(str(parameter.device) for parameter in trainer.unwrapped_models[0].parameters())
        finalize(trainer)

    BaseMegatronTrainer.finalize_training = look_and_finalize
    return lambda: (devices, 'HCCL_CONNECT_TIMEOUT' in os.environ)  # upstream's NPU patches set this variable


def test_moe_dpo_matches_transformers(dpo, tiny, tmp_path):
    flags = {**dpo, **tiny('qwen3_moe'), 'train_iters': 2, 'global_batch_size': 2, 'micro_batch_size': 1}
    run = train({**flags, **LAYOUT}, tmp_path, where_the_model_is, ranks=4, import_path=ascend_path())
    assert_matches(run, reference_history(flags))
    assert run.job.results == [({f'npu:{rank}'}, True) for rank in range(4)]
