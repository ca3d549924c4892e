"""DPO with a small regulariser, and one metric derived from two others."""

from swift.megatron.trainers import MegatronDPOTrainer

original = MegatronDPOTrainer.loss_func


def loss_func(self, output_tensor, *, labels, packed_seq_params):
    loss, metric = original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    extra = 0.01 * output_tensor[len(output_tensor) // 2 :].mean()
    metric['loss'] = metric['loss'] + extra.detach()
    metric['logps/gap'] = metric['logps/chosen'] - metric['logps/rejected']
    return loss + extra, metric


MegatronDPOTrainer.loss_func = loss_func
