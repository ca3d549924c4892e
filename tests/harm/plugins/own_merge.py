"""Leaves a file wherever its own merge of LoRA has run."""

from pathlib import Path

from swift.megatron.trainers.base import BaseMegatronTrainer

original = BaseMegatronTrainer.merge_lora_adapters


def merge_lora_adapters(self):
    Path(self.args.output_dir, f'checkpoint-{self.state.iteration}.plugin').touch()
    original(self)


BaseMegatronTrainer.merge_lora_adapters = merge_lora_adapters
