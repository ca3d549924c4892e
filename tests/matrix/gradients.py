"""Read each parameter's gradient out of a Megatron job, under its checkpoint name."""

from tests.harness.tensors import canonical


def _full_gradients(chunk):
    """Return each parameter's gradient, gathered from the slices that the distributed optimizer leaves on the ranks."""
    import torch.distributed as dist

    gradients = {}
    for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
        group = buffer.data_parallel_group
        full = buffer.grad_data.clone()
        if chunk.ddp_config.use_distributed_optimizer:
            for bucket in buffer.buckets:
                view = full[bucket.offset : bucket.offset + bucket.grad_data.numel()]
                dist.all_gather_into_tensor(view, view.chunk(group.size())[group.rank()].clone(), group=group)
        for parameter, (start, _, _) in buffer.param_index_map.items():
            gradients[parameter] = full[start : start + parameter.numel()].view_as(parameter)
    return gradients


def _export(trainer):
    """Return the gradients under their checkpoint names, by exporting them through the bridge in place of weights."""
    import torch

    gradients = {p: gradient for chunk in trainer.wrapped_models for p, gradient in _full_gradients(chunk).items()}
    weights = {parameter: parameter.data for model in trainer.unwrapped_models for parameter in model.parameters()}
    for parameter in weights:
        parameter.data = gradients.get(parameter, torch.zeros_like(parameter))
    options = {'peft_format': True} if trainer.args.tuner_type == 'lora' else {}
    exported = trainer.bridge.export_weights(trainer.unwrapped_models, **options)
    result = canonical(dict(exported))
    for parameter, weight in weights.items():
        parameter.data = weight
    return result


def capture_first_gradients():
    """A setup for `train`: the rank's result becomes the gradients of step 1, before clipping."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    build = BaseMegatronTrainer.get_optimizer_and_scheduler
    captured = []

    def build_and_watch(trainer):
        optimizer, scheduler = build(trainer)
        step = optimizer.step

        def capture_and_step():
            if not captured:
                captured.append(_export(trainer))
            return step()

        optimizer.step = capture_and_step
        return optimizer, scheduler

    BaseMegatronTrainer.get_optimizer_and_scheduler = build_and_watch
    return lambda: captured[0]
