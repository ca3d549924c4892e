"""Logs a figure of its own on one rank."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map
from swift.utils import is_last_rank


class Mine(MegatronCallback):
    def on_step_end(self):
        if is_last_rank() and self.state.iteration == 2:
            self.trainer.on_log({'n_steps': 1, 'my_score': 1.0})


megatron_callbacks_map['mine'] = Mine
