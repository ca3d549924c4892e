"""Doubles the global batch after the first step."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_step_begin(self):
        if self.state.iteration == 1:
            self.args.global_batch_size *= 2
            self.args.num_microbatches *= 2
            self.args.eval_iters //= 2


megatron_callbacks_map['mine'] = Mine
