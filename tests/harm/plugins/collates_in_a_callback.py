"""Collates a probe batch with the trainer's collator, and logs the size of its mask."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_log(self, logs):
        messages = [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}]
        batch = self.trainer.data_collator([self.trainer.template.encode({'messages': messages})])
        logs['mask_size'] = batch['attention_mask'].numel()


megatron_callbacks_map['mine'] = Mine
