from tests.harness.training import train, without

ALARM = 'THE REFERENCE MODEL LOOKS WRONG'


def spoil_the_reference():
    from swift.megatron.trainers import MegatronDPOTrainer

    setup = MegatronDPOTrainer.setup_model_training

    def spoiled(self):
        for parameter in self.ref_models[0].parameters():
            parameter.data.mul_(2)
        setup(self)

    MegatronDPOTrainer.setup_model_training = spoiled


def test_a_first_loss_far_from_ln_2_is_said_loudly_and_once(dpo, tmp_path):
    def output(*setups, env=None):
        flags = {**dpo, 'train_iters': 2, 'pipeline_model_parallel_size': 2}
        return train(flags, tmp_path, *setups, ranks=2, env=env).job.succeeded().output

    assert ALARM not in output(spoil_the_reference, env=without('reference-check'))
    spoiled = output(spoil_the_reference)
    assert spoiled.count(ALARM) == 1
    assert 'not ln 2' in spoiled
    assert ALARM not in output()
