"""Saves after every step of a job that would save once per epoch."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_train_begin(self):
        self.args.save_steps = 1


megatron_callbacks_map['mine'] = Mine
