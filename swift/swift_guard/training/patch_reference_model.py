import copy
import os
from dataclasses import asdict

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.run import record
from swift_guard.training import reference
from swift_guard.upstream import Arguments, Original, T, Trainer

PATCH = Patch(
    group='results',
    fault='DPO and KTO silently use the wrong reference: the model before SFT with `--mcore_model` or `--adapters`, '
    'and the checkpoint itself after a resume.',
    retire_when='ms-swift takes the model that training started from, and remembers it.',
    contract={'load_mcore_checkpoint': 'For the reference it gets a copy of the arguments, with `finetune` set.'},
    stops_job='The reference that a resumed run began with is missing or has changed.',
    changes_numbers='The reference of DPO and KTO, after SFT or a resume.',
    fault_in={'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer': 'prepare_model _load_checkpoint'},
)


@PATCH.wraps('swift.megatron.arguments.rlhf_args:MegatronRLHFArguments.__post_init__')
def name_the_reference(original: Original[None], self: Arguments) -> None:
    """With upstream's own flags, so that args.json says the same to stock ms-swift."""
    original(self)
    if self.rlhf_type not in reference.METHODS:
        return
    chosen = reference.resolve(vars(self))
    if chosen.flag and not reference.named(vars(self)):
        setattr(self, chosen.flag, [chosen.path] if chosen.flag == 'ref_adapters' else chosen.path)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer.prepare_model')
def log_the_reference(original: Original[None], self: Trainer) -> None:
    original(self)
    if self.args.rlhf_type in reference.METHODS:
        chosen = reference.resolve(vars(self.args))
        run_state.of(self).reference = chosen
        record.write(self.args.output_dir, reference=asdict(chosen))
        if is_rank_zero():
            logger.info(f'The {self.args.rlhf_type.upper()} reference is {chosen}.')


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def load_only_weights(original: Original[T], args: Arguments, *others: object, **kwargs: object) -> T:
    """In a resumed run, upstream would take the reference's data position and RNG state, and insist on its layout."""
    if kwargs.get('load_arg') in ('mcore_ref_model', 'mcore_ref_adapter'):
        args = copy.copy(args)
        args.finetune = True
    return original(args, *others, **kwargs)


@PATCH.acts(events.SAVE.before)
def save_the_identity(call: events.TrainerCall) -> None:
    """Write it before the weights, so that no finished checkpoint lacks it."""
    trainer = call.trainer
    chosen = run_state.of(trainer).reference
    if is_rank_zero() and chosen:
        chosen.save(os.path.join(trainer.args.output_dir, f'checkpoint-{trainer.state.iteration}'))
