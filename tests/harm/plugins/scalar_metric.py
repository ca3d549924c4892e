"""Logs one more scalar, which upstream averages."""

from swift.megatron.trainers import MegatronTrainer

original = MegatronTrainer.loss_func


def loss_func(self, output_tensor, *, labels, **kw):
    loss, n, metrics = original(self, output_tensor, labels=labels, **kw)
    metrics['max_token_loss'] = (output_tensor.detach() * (labels != -100)).max()
    return loss, n, metrics


MegatronTrainer.loss_func = loss_func
