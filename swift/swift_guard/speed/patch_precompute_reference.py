from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import sigterm
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped, user_code
from swift_guard.upstream import TRAINER, Arguments, Batch, Model, Original, Tensor, Trainer, torch

PATCH = Patch(
    group='speed',
    fault='DPO holds a second model and repeats its forward pass in every epoch.',
    retire_when="ms-swift's Megatron DPO can precompute its reference.",
    contract={
        'data_collator': 'The collator adds a key for each pair.',
        'ref_models': "The list is empty during training. The patch steps aside for a plugin's code in the loader, "
        'the iterators or the step.',
    },
    stops_job='A pair has other tokens than when the reference saw it.',
    changes_numbers="Rounding of the reference's log-probabilities.",
    setting=(settings.PRECOMPUTE_REFERENCE, '1'),
    helped_by={'preemption': "after SIGTERM, the reference's results so far are stored"},
    fault_in={'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer': 'forward_step loss_func'},
    swaps={'swift.megatron.trainers.dpo_trainer:DummyDPOTrainer': 'dpo_loss'},
    needs={
        TRAINER: '_prepare_dataloader _create_dataloader',
        'swift.utils': 'gc_collect',
        'megatron.core.pipeline_parallel': 'get_forward_backward_func',
    },
)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer._get_data_collator')
def name_each_pair(original: Original[Original[Batch]], self: Trainer) -> Original[Batch]:
    if not PATCH.turned_on():
        return original(self)
    if _steps_aside(self):
        return original(self)
    from swift_guard.speed.reference.stored_reference import KeyedCollator

    state = run_state.of(self)
    state.reference_logps = {}
    state.keyed_collator = KeyedCollator(original(self))
    return state.keyed_collator


def _cannot_be_precomputed(args: Arguments) -> str | None:
    if args.rlhf_type != 'dpo':
        return 'it is implemented for DPO only'
    if args.tuner_type == 'lora_llm':
        return 'with --tuner_type lora_llm the reference shares a vision tower that is being trained'
    if args.streaming:
        return 'streamed data cannot be read ahead'
    if args.moe_expert_capacity_factor is not None:
        return "with --moe_expert_capacity_factor a pair's result depends on the rest of its batch"
    return None


def _steps_aside(trainer: Trainer) -> bool:
    """Say whether the reference must run in every step. If so, rank 0 warns of it."""
    reason = _cannot_be_precomputed(trainer.args)
    plugin = user_code.in_step(trainer, also=(*user_code.LOADER_PATH, *user_code.ITERATOR_PATH))
    if plugin and not reason:
        reason = f"{plugin} takes part in each step, and may change its pairs or need the reference's own output"
    if reason and is_rank_zero():
        logger.warning(f'{settings.PRECOMPUTE_REFERENCE.name} has no effect: {reason}.')
    return bool(reason)


@PATCH.acts(events.READY.after)
def ask_the_reference_once(ready: events.Ready) -> None:
    trainer = ready.trainer
    state = run_state.of(trainer)
    if state.keyed_collator is None or trainer.state.iteration >= trainer.args.train_iters:
        return
    if _steps_aside(trainer):  # a callback may have replaced a method since the trainer was created
        state.keyed_collator.adds_keys = False
        state.reference_logps = None
        return
    from swift.utils import gc_collect

    from swift_guard.speed.reference import precompute

    table = precompute.fill_table(trainer, ready.train_dataset, ready.val_dataset, lambda: sigterm.received)
    if table is None:
        sigterm.exit_stopped("before training, and stored the reference's results so far")
    state.reference_logps = table
    trainer.ref_models.clear()
    gc_collect()


@PATCH.wraps('swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer.forward_step')
def run_the_policy_alone(original: Original[object], self: Trainer, data_iterator: object, model: Model) -> object:
    table = run_state.of(self).reference_logps
    if table is None:
        return original(self, data_iterator, model)

    from swift_guard.speed.reference import precompute

    _, inputs, keys = precompute.take_batch(self, data_iterator, model)
    if any(key not in table for key in keys):
        raise SwiftGuardError(
            'A pair has other tokens than when the reference saw it, so its template or preprocessing is random. '
            f'Unset {settings.PRECOMPUTE_REFERENCE.name}.'
        )

    def loss(losses: Tensor) -> object:
        stored = torch.tensor([table[key] for key in keys]).to(losses.device, non_blocking=True)
        dpo_loss = self.dummy_dpo_trainer.dpo_loss
        # Upstream expects the reference's output in front of the policy's. What stands there is never used.
        both = torch.cat([losses.detach(), losses])
        with swapped(self.dummy_dpo_trainer, dpo_loss=lambda good, bad, *_: dpo_loss(good, bad, *stored.T)):
            return self.loss_func(both, labels=inputs['labels'], packed_seq_params=inputs.get('packed_seq_params'))

    return model(**inputs), loss
