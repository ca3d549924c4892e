"""Stops early from a callback: it saves, finishes and exits."""

import sys

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_step_end(self):
        if self.state.iteration == 2:
            self.trainer.save_checkpoint()
            self.trainer.finalize_training()
            sys.exit(0)


megatron_callbacks_map['mine'] = Mine
