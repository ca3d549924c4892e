"""placement-audit: a misplaced tensor is named before the first step, on a simulated NPU."""

from functools import partial

from tests.harness.fake_npu import on_npu
from tests.harness.training import train, without


def after_preparing(change):
    from swift.megatron.trainers import MegatronDPOTrainer

    prepare = MegatronDPOTrainer.prepare_model

    def prepare_and_change(self):
        prepare(self)
        change(self)

    MegatronDPOTrainer.prepare_model = prepare_and_change


def misplace(trainer):
    import torch

    weight = trainer.ref_models[0].decoder.final_layernorm.weight
    weight.data = weight.data.cpu()
    trainer.unwrapped_models[0].register_buffer('scales', torch.ones(2, device='npu:0'))


def test_stray_tensors_are_reported_by_name_device_and_rank(dpo, tmp_path):
    setup = partial(after_preparing, misplace)
    unpatched = train(dpo, tmp_path / 'unpatched', setup, **on_npu(without('placement-audit'))).job.errors[0]
    assert 'found at least two devices' in unpatched
    patched = train(dpo, tmp_path / 'patched', setup, **on_npu()).job.errors[0]
    assert 'Tensors on the wrong device: 2.\n  rank 0 on node 0' in patched
    assert 'the policy tensor scales is on npu:0, not npu:3' in patched
    assert 'the reference tensor decoder.final_layernorm.weight is on cpu, not npu:3' in patched


def offload_on_purpose(trainer):
    import torch

    table = trainer.unwrapped_models[0].table = torch.nn.Module()
    table.cpu_offload = True
    table.register_buffer('rows', torch.ones(4))
    trainer.ref_models[0].register_buffer('scalar', torch.tensor(1.0))


def test_deliberate_offload_passes(dpo, tmp_path):
    flags = {**dpo, 'train_iters': 1}
    assert len(train(flags, tmp_path, partial(after_preparing, offload_on_purpose), **on_npu()).losses) == 1
