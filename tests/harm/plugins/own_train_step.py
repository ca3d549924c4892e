"""Has a training step of its own, which runs `args.num_microbatches` micro-batches."""

from megatron.core.pipeline_parallel import get_forward_backward_func
from swift.megatron.trainers.base import BaseMegatronTrainer


def train_step(self, batches):
    for model in self.wrapped_models:
        model.zero_grad_buffer()
    self.optimizer.zero_grad()
    sizes = {'seq_length': self.args.seq_length, 'micro_batch_size': self.args.micro_batch_size}
    metrics = get_forward_backward_func()(
        forward_step_func=self.forward_step,
        data_iterator=batches,
        model=self.wrapped_models,
        num_microbatches=self.args.num_microbatches,
        **sizes,
    )
    updated, norm, _ = self.optimizer.step()
    return metrics, norm, updated


BaseMegatronTrainer.train_step = train_step
