from collections.abc import Callable
from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.dpo.reference import cannot_be_precomputed
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.supervise import rank_monitor, stopping

PATCH = Patch(
    'precompute-reference',
    fault='DPO holds a second model and repeats its forward pass in every epoch. This fix acts only with '
    '`SWIFT_GUARD_PRECOMPUTE_REFERENCE=1`.',
    retire_when="ms-swift's Megatron DPO can precompute its reference.",
)


@PATCH.wraps('swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer._get_data_collator')
def name_each_pair(original: Callable[..., Any], self: Any) -> Any:
    if not settings.PRECOMPUTE_REFERENCE.get():
        return original(self)
    if reason := cannot_be_precomputed(self.args):
        if is_rank_zero():
            logger.warning(f'{settings.PRECOMPUTE_REFERENCE.name} has no effect: {reason}.')
        return original(self)
    from swift_guard.dpo.stored_reference import KeyedCollator

    self.swift_guard_logps = {}
    return KeyedCollator(original(self))


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.setup_training')
def ask_the_reference_once(original: Callable[..., Any], self: Any, train_dataset: Any, val_dataset: Any) -> Any:
    iterators = original(self, train_dataset, val_dataset)
    if hasattr(self, 'swift_guard_logps') and self.state.iteration < self.args.train_iters:
        from swift.utils import gc_collect

        from swift_guard.dpo import precompute

        self.swift_guard_logps = precompute.fill_table(self, train_dataset, val_dataset, lambda: rank_monitor.terminated)
        if self.swift_guard_logps is None:
            rank_monitor.leave_on_purpose()
            stopping.exit_stopped("before training, and stored the reference's results so far")
        self.ref_models.clear()
        gc_collect()
    return iterators


@PATCH.wraps('swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer.forward_step')
def run_the_policy_alone(original: Callable[..., Any], self: Any, data_iterator: Any, model: Any) -> Any:
    if not hasattr(self, 'swift_guard_logps'):
        return original(self, data_iterator, model)
    from swift_guard.dpo import precompute

    return precompute.forward_step(self, self.swift_guard_logps, data_iterator, model)
