"""A callback gives the trainer a loss that needs the reference's own output, once training begins."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_train_begin(self):
        original = self.trainer.loss_func

        def loss_func(output_tensor, *, labels, packed_seq_params):
            loss, metrics = original(output_tensor, labels=labels, packed_seq_params=packed_seq_params)
            reference, policy = (each[labels != -100] for each in output_tensor.chunk(2))
            return loss + 50 * (policy - reference.detach()).square().mean(), metrics

        self.trainer.loss_func = loss_func


megatron_callbacks_map['mine'] = Mine
