"""A LoRA job with virtual pipeline stages can resume."""

from tests.harness.training import resume_flags, train, without


def test_lora_resumes_with_virtual_stages(resumable, tmp_path):
    layout = {'pipeline_model_parallel_size': 2, 'virtual_pipeline_model_parallel_size': 2}
    flags = {**resumable, **layout, 'tuner_type': 'lora', 'train_iters': 4}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=2, env=without('resume-virtual-stages'))
    assert 'Missing key(s) in state_dict' in unpatched.job.errors[0]
    assert train(resume, tmp_path / 'patched', ranks=2).losses == uninterrupted.losses[2:]
