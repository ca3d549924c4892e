"""A tracker that expects every logged value to be a number."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_log(self, logs):
        self.sent = {k: float(v) for k, v in logs.items()}


megatron_callbacks_map['mine'] = Mine
