"""A disk on which reading a checkpoint back takes longer than a save interval."""

import os
import sys
import threading
import time

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map
from swift.megatron.trainers.base import BaseMegatronTrainer


class Mine(MegatronCallback):
    def on_train_begin(self):
        self.saved = 0

        def hook(event, a):
            if (
                event == 'open'
                and str(a[0]).endswith('.safetensors')
                and threading.current_thread() is not threading.main_thread()
            ):
                step, end = int(str(a[0]).split('checkpoint-')[1].split('/')[0]), time.time() + 30
                while self.saved <= step < 3 and time.time() < end:
                    time.sleep(0.05)

        sys.addaudithook(hook)

    def on_save(self, output_dir):
        self.saved = self.state.iteration

    def on_train_end(self):
        print('@@ kept', sorted(d for d in os.listdir(self.args.output_dir) if d.startswith('checkpoint')))


original = BaseMegatronTrainer.train_step


def train_step(self, train_data_iterator):
    time.sleep(2)
    return original(self, train_data_iterator)


BaseMegatronTrainer.train_step = train_step
megatron_callbacks_map['mine'] = Mine
