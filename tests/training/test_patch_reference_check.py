"""A reference model that differs from the policy by mistake gets a warning."""

from tests.harness.training import train, without

WARNING = 'THE REFERENCE MODEL LOOKS WRONG'


def corrupt_the_reference():
    from swift.megatron.trainers import MegatronDPOTrainer

    setup = MegatronDPOTrainer.setup_model_training

    def corrupt_and_set_up(self):
        for parameter in self.ref_models[0].parameters():
            parameter.data.mul_(2)
        setup(self)

    MegatronDPOTrainer.setup_model_training = corrupt_and_set_up


def test_a_first_loss_far_from_ln_2_gets_one_warning(dpo, tmp_path):
    def output(*setups, env=None):
        flags = {**dpo, 'train_iters': 2, 'pipeline_model_parallel_size': 2}
        return train(flags, tmp_path, *setups, ranks=2, env=env).job.succeeded().output

    assert WARNING not in output(corrupt_the_reference, env=without('reference-check'))
    corrupted = output(corrupt_the_reference)
    assert corrupted.count(WARNING) == 1
    assert 'expected ln 2' in corrupted
    assert WARNING not in output()
