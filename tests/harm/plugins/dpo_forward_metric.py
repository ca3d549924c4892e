"""Derives a metric in a wrapper of `forward_step`."""

from swift.megatron.trainers import MegatronDPOTrainer

original = MegatronDPOTrainer.forward_step


def forward_step(self, data_iterator, model):
    output, loss_func = original(self, data_iterator, model)

    def with_gap(output):
        loss, metric = loss_func(output)
        metric['logps/gap'] = metric['logps/chosen'] - metric['logps/rejected']
        return loss, metric

    return output, with_gap


MegatronDPOTrainer.forward_step = forward_step
