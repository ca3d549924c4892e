"""reference-placement: the reference and the teacher reach the device, in the policy's dtypes."""

import math
import sys
from unittest.mock import Mock

import pytest

from tests.harness.auditing import flagged
from tests.harness.fake_npu import on_npu
from tests.harness.ranks import in_process
from tests.harness.real_te import NEW_TE
from tests.harness.reference import assert_matches, reference_history
from tests.harness.releases import needs_fault, needs_flag
from tests.harness.training import BF16, FSDP, argv, train, without


def test_the_reference_reaches_the_npu_with_cpu_initialization(dpo, tmp_path):
    flags = {**dpo, 'train_iters': 2}
    initialized = {**flags, 'use_cpu_initialization': True}
    unpatched = train(initialized, tmp_path / 'unpatched', **on_npu(without('reference-placement', 'placement-audit')))
    assert 'Expected all tensors to be on the same device' in unpatched.job.errors[0]
    assert_matches(train(initialized, tmp_path / 'patched', **on_npu()), reference_history(flags))


def teacher_devices(flags):
    """Run upstream's loading of the teacher, on a GKD trainer that has no student."""
    sys.modules['swift.infer_engine.grpo_vllm_engine'] = Mock()  # ms-swift 4.1 to 4.3 import vLLM with the trainer
    from swift.megatron import MegatronRLHFArguments
    from swift.megatron.trainers.gkd_trainer import MegatronGKDTrainer
    from swift.megatron.trainers.rlhf_mixin import MegatronRLHFTrainer
    from swift.utils import parse_args

    trainer = object.__new__(MegatronGKDTrainer)
    trainer.args = args = parse_args(MegatronRLHFArguments, argv(flags))[0]
    unused = ('use_teacher_api', '_is_self_distillation', '_teacher_use_disable_adapter', 'offload_teacher_model')
    vars(trainer).update(dict.fromkeys(unused, False))
    if 'mcore_bridge' not in sys.modules:  # ms-swift 4.0 sets these in the trainer's constructor
        trainer.teacher_bridge = args.megatron_model_meta.bridge_cls(args)
        trainer.teacher_config = (
            args.model_info.config or args.get_model_processor(load_model=False)[1].model_info.config
        )
    MegatronRLHFTrainer.prepare_model = lambda self: None
    trainer.prepare_model()
    return {str(parameter.device) for parameter in trainer.teacher_models[0].parameters()}


def test_the_teacher_reaches_the_npu_with_cpu_initialization(dpo, tmp_path):
    flags = {**dpo, 'teacher_model': dpo['model'], 'teacher_model_type': 'qwen3', 'output_dir': tmp_path}
    assert in_process(teacher_devices, flags, **on_npu()) == {'npu:3'}
    flags['use_cpu_initialization'] = True
    assert 'cpu' in in_process(teacher_devices, flags, **on_npu(without('reference-placement')))
    assert in_process(teacher_devices, flags, **on_npu()) == {'npu:3'}


def norms_are_made_in_fp32():
    """As MindSpeed's RMSNorm is."""
    import torch
    from transformer_engine.pytorch import LayerNormLinear

    build = LayerNormLinear.__init__

    def build_with_fp32_norm(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.layer_norm_weight.data = self.layer_norm_weight.data.float()
        self.register_forward_pre_hook(lambda module, inputs: dtypes.add(module.layer_norm_weight.dtype))

    dtypes = set()
    LayerNormLinear.__init__ = build_with_fp32_norm
    torch.nn.functional.linear = lambda x, weight, bias=None: x.to(weight.dtype) @ weight.T
    return lambda: sorted(map(str, dtypes))


def test_the_reference_computes_in_the_policys_dtypes(dpo, tmp_path):
    flags = {**dpo, **BF16, 'train_iters': 1}
    unpatched = train(flags, tmp_path / 'unpatched', norms_are_made_in_fp32, env=without('reference-placement'))
    assert unpatched.job.succeeded().results == [['torch.bfloat16', 'torch.float32']]
    assert unpatched.losses != pytest.approx([math.log(2)], abs=1e-6)
    patched = train(flags, tmp_path / 'patched', norms_are_made_in_fp32)
    assert patched.job.succeeded().results == [['torch.bfloat16']]
    assert patched.losses == pytest.approx([math.log(2)], abs=1e-6)
    assert 'reference-placement' in flagged(unpatched)
    assert 'reference-placement' not in flagged(patched)


def watch_the_references_dtypes():
    from swift.megatron.trainers import MegatronDPOTrainer

    train, dtypes = MegatronDPOTrainer.train, set()

    def watch_and_train(self, *datasets):
        dtypes.update(str(parameter.dtype) for parameter in self.ref_models[0].parameters())
        train(self, *datasets)

    MegatronDPOTrainer.train = watch_and_train
    return lambda: dtypes


@needs_flag('use_megatron_fsdp')
@needs_fault('fsdp-lone-shard')
def test_fsdps_master_weights_do_not_widen_the_reference(dpo, backend, tmp_path):
    flags = {**dpo, **BF16, **FSDP, 'train_iters': 1}
    flags['gradient_accumulation_fusion'] = False  # which megatron-core 0.16 cannot do under FSDP in bf16
    run = backend(NEW_TE).train(flags, tmp_path, watch_the_references_dtypes, ranks=2)
    assert run.job.succeeded().results == [{'torch.bfloat16'}] * 2
    assert run.losses == pytest.approx([math.log(2)], abs=1e-6)
