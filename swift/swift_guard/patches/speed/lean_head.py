from collections.abc import Callable
from typing import Any

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.log import warn_once
from swift_guard.patching import Patch

PATCH = Patch(
    'lean-head',
    fault='Logits are computed for every token, supervised or not, and all are held in fp32. This fix acts only with '
    '`SWIFT_GUARD_LEAN_HEAD=1`.',
    retire_when='Megatron fuses its output layer with its loss, on every device.',
)


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def count_on_the_host(original: Callable[..., Any], args: Any, data: Any, vp_stage: int | None = None) -> Any:
    labels = data.get('labels') if settings.LEAN_HEAD.get() and args.task_type == 'causal_lm' else None
    # Rollout batches arrive on the device, where counting would add a sync.
    if labels is None or labels.device.type != 'cpu':
        return original(args, data, vp_stage)
    from swift_guard.lean_head.deferred_logits import Supervised

    supervised = Supervised.count(args, data)
    batch = original(args, data, vp_stage)
    if batch['labels'] is not None:
        batch['labels'].swift_guard_supervised = supervised
    return batch


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def skip_the_logits(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (settings.LEAN_HEAD.get() and self.post_process):
        return original(self, *args, **kwargs)
    from swift_guard.lean_head import deferred_logits

    labels = kwargs.get('labels')
    supervised: Any = getattr(labels, 'swift_guard_supervised', None)
    if reason := deferred_logits.obstacle(self) or (not supervised and 'this trainer needs the logits themselves'):
        if identity.rank() == identity.world_size() - 1:  # it has a head in every layout
            warn_once(f'{settings.LEAN_HEAD.name} has no effect: {reason}.')
        return original(self, *args, **kwargs)
    with deferred_logits.deferring(self, labels, supervised):
        return original(self, *args, **kwargs)
