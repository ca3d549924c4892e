"""Watches the largest logit through a module hook."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_train_begin(self):
        self.trainer.unwrapped_models[0].output_layer.register_forward_hook(
            lambda m, i, o: setattr(self, 'top', o[0].max().item())
        )


megatron_callbacks_map['mine'] = Mine
