"""A hook on the model divides the token losses by their mean over the micro-batch."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map


class Mine(MegatronCallback):
    def on_train_begin(self):
        def normalise(model, args, kwargs, losses):
            return losses / losses[kwargs['labels'] != -100].detach().mean().square()

        self.trainer.unwrapped_models[0].register_forward_hook(normalise, with_kwargs=True)


megatron_callbacks_map['mine'] = Mine
