"""DPO-Positive, whose loss needs the reference's own output."""

from swift.megatron import trainers
from swift.megatron.trainers import MegatronDPOTrainer


class Mine(MegatronDPOTrainer):
    def loss_func(self, output_tensor, *, labels, packed_seq_params):
        loss, metric = super().loss_func(output_tensor, labels=labels, packed_seq_params=packed_seq_params)
        ref, policy = (self.get_logps(each, labels, packed_seq_params) for each in output_tensor.chunk(2))
        n = len(policy) // 2
        penalty = (ref[:n].detach() - policy[:n]).clamp(min=0).mean()
        return loss + 5 * penalty, {**metric, 'penalty': penalty.detach()}


trainers.MegatronDPOTrainer = Mine
