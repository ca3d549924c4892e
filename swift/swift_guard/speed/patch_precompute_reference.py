"""precompute-reference: run DPO's reference model once before training, and then free it.

Upstream: `MegatronDPOTrainer.forward_step` runs the reference model and then the policy on every micro-batch. In full
training, the reference is a second model that stays on the device.

Problem: the reference never changes, but its forward pass is repeated in every epoch and every evaluation. Its weights
take memory for the entire run.

Fix: with SWIFT_GUARD_PRECOMPUTE_REFERENCE=1, compute the reference's log-probabilities of all pairs before the first
step, store them in the output folder, and free the model. Each step then runs only the policy, and looks up the
reference's values. The logic is in `reference/`.
"""

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import sigterm
from swift_guard.cluster.barrier import first_of_all_ranks
from swift_guard.common import run_state, speed_options
from swift_guard.patching import Patch, events, swapped, user_code
from swift_guard.speed.reference import limits
from swift_guard.upstream import TRAINER, Batch, Model, Original, Tensor, Trainer, torch

PATCH = Patch(
    group='speed',
    fault='DPO keeps the reference model in memory, and repeats its forward pass in every epoch.',
    retire_when="ms-swift's Megatron DPO can precompute the reference's log-probabilities.",
    contract={
        'data_collator': 'The collator adds a list to the batch, with a key for each pair.',
        'ref_models': 'The list is empty during training. The patch stays off if a plugin has code in the data loader, '
        'the data iterators or the step.',
    },
    stops_job="A pair's tokens in training differ from its tokens when the reference was precomputed.",
    changes_numbers="The rounding of the reference's log-probabilities changes.",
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


def _decline_to_precompute(trainer: Trainer, reason: str) -> None:
    speed_options.say_no_effect(settings.PRECOMPUTE_REFERENCE, reason, instead='Training goes on without precomputing.')
    state = run_state.of(trainer)
    if state.keyed_collator:
        state.keyed_collator.adds_keys = False
    state.reference_logps = None


def _check_can_precompute(trainer: Trainer) -> bool:
    """Return whether the reference can be precomputed. If it cannot, turn precomputing off and say why."""
    reason = limits.obstacle(trainer.args)
    plugin = user_code.in_step(trainer, also=(*user_code.LOADER_PATH, *user_code.ITERATOR_PATH))
    if plugin and not reason:
        reason = f"the code in {plugin} runs in each step, and may change the pairs or need the reference's output"
    if reason:
        _decline_to_precompute(trainer, reason)
    return not reason


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer._get_data_collator')
def add_pair_keys_to_batches(original: Original[Original[Batch]], self: Trainer) -> Original[Batch]:
    """Wrap the collator, so that each batch carries the keys under which its pairs are stored."""
    if not PATCH.turned_on() or not _check_can_precompute(self):
        return original(self)
    from swift_guard.speed.reference.stored_reference import KeyedCollator

    state = run_state.of(self)
    state.reference_logps = {}
    state.keyed_collator = KeyedCollator(original(self))
    return state.keyed_collator


@PATCH.acts(events.READY.before)
def decide_whether_to_precompute(ready: events.Ready) -> None:
    """Turn precomputing off where it cannot act, and where it is a risk that only SWIFT_GUARD_FAST=1 asks for."""
    trainer = ready.trainer
    can_precompute = _check_can_precompute(trainer)  # the wrapper of the collator does not run in SFT
    if not settings.PRECOMPUTE_REFERENCE.is_implied():
        return
    own_reason = None
    if can_precompute:
        own_reason = limits.risk(trainer, ready.train_dataset, ready.val_dataset)
    # Nodes may have prepared their data separately. A rank that precomputed alone would wait for the others forever.
    reason = first_of_all_ranks(own_reason)
    if reason:
        _decline_to_precompute(trainer, reason)


@PATCH.acts(events.READY.after)
def precompute_and_free_reference(ready: events.Ready) -> None:
    """Compute the reference's log-probabilities before the first step, and free the reference model."""
    trainer = ready.trainer
    state = run_state.of(trainer)
    if state.reference_logps is None or trainer.state.iteration >= trainer.args.train_iters:
        return
    # Check again, because a callback may have replaced a method since the trainer was created.
    if not _check_can_precompute(trainer):
        return
    from swift.utils import gc_collect

    from swift_guard.speed.reference import precompute

    table = precompute.fill_table(trainer, ready.train_dataset, ready.val_dataset, must_stop=lambda: sigterm.received)
    if table is None:
        sigterm.exit_stopped('before training. The reference log-probabilities computed so far are saved for reuse')
    state.reference_logps = table
    trainer.ref_models.clear()
    gc_collect()


@PATCH.wraps('swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer.forward_step')
def forward_policy_only(original: Original[object], self: Trainer, data_iterator: object, model: Model) -> object:
    """Run the policy, and return a loss function that uses the reference's precomputed log-probabilities."""
    table = run_state.of(self).reference_logps
    if table is None:
        return original(self, data_iterator, model)

    from swift_guard.speed.reference import precompute

    _, inputs, keys = precompute.take_batch(self, data_iterator, model)
    if any(key not in table for key in keys):
        raise SwiftGuardError(
            'A DPO pair has no precomputed reference log-probabilities. Its tokens have probably changed since they '
            'were computed, which happens if the template or the preprocessing is random. '
            f'To train without precomputing, {settings.PRECOMPUTE_REFERENCE.how_to_turn_off()} and start the job again.'
        )

    def compute_loss(policy_losses: Tensor) -> object:
        """Call upstream's `loss_func`, with the stored values in place of the reference's."""
        stored = torch.tensor([table[key] for key in keys]).to(policy_losses.device, non_blocking=True)
        dpo_loss = self.dummy_dpo_trainer.dpo_loss

        def dpo_loss_with_stored_reference(chosen_logps: Tensor, rejected_logps: Tensor, *_: Tensor) -> object:
            reference_chosen, reference_rejected = stored.T
            return dpo_loss(chosen_logps, rejected_logps, reference_chosen, reference_rejected)

        # Upstream expects the reference's output in front of the policy's output. Our placeholder there is never used.
        output = torch.cat([policy_losses.detach(), policy_losses])
        with swapped(self.dummy_dpo_trainer, dpo_loss=dpo_loss_with_stored_reference):
            return self.loss_func(output, labels=inputs['labels'], packed_seq_params=inputs.get('packed_seq_params'))

    return model(**inputs), compute_loss
