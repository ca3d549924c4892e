from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, user_code
from swift_guard.training import loss_types
from swift_guard.upstream import Arguments, Original, PackedSeqParams, T, Tensor, Trainer

_DPO = 'swift.megatron.trainers.dpo_trainer'
PATCH = Patch(
    group='results',
    fault='DPO trains with the sigmoid loss whatever `--loss_type` says, and takes a mistyped `--f_divergence_type` '
    'for the default. KTO dies in its first step on a type that it does not know.',
    report='https://github.com/modelscope/ms-swift/pull/10167',
    retire_when="ms-swift's Megatron DPO passes the type on, with what each type needs.",
    contract={'dpo_loss': "Upstream's call gets the `loss_type`. A call that names a type itself is left alone."},
    stops_job='`--loss_type` or `--f_divergence_type` is unknown.',
    changes_numbers='DPO trains with the `--loss_type` that was given.',
    fault_in={f'{_DPO}:MegatronDPOTrainer': 'loss_func', 'swift.rlhf_trainers.dpo_trainer:DPOTrainer': 'dpo_loss'},
    needs={_DPO: 'DummyDPOTrainer', 'swift.megatron.trainers.kto_trainer': 'MegatronKTOTrainer DummyKTOTrainer'},
)

DPO_LOSSES = (
    'sigmoid', 'robust', 'exo_pair', 'hinge', 'ipo', 'bco_pair', 'sppo_hard', 'nca_pair', 'aot', 'aot_unpaired',
    'apo_zero', 'apo_down', 'discopop', 'sft',
)  # fmt: skip
_KNOWN: dict[str, dict[str, tuple[str, ...]]] = {
    'dpo': {'loss_type': DPO_LOSSES, 'f_divergence_type': ('reverse_kl', 'js_divergence', 'alpha_divergence')},
    'kto': {'loss_type': ('kto', 'apo_zero_unpaired')},
}
_NEED_LENGTHS = ('ipo', 'sft')


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def check_names(original: Original[None], self: Arguments) -> None:
    original(self)
    for flag, known in _KNOWN.get(method := self.rlhf_type or '', {}).items():
        if (value := getattr(self, flag)) not in known and not _plugin_has_a_loss(method):
            raise SwiftGuardError(
                f'{method.upper()} has no --{flag} {value!r}.{settings.did_you_mean(value, known)} '
                f'Use one of: {", ".join(known)}.'
            )
    if self.rlhf_type == 'dpo' and is_rank_zero():
        _warn_of_limits(self)


def _plugin_has_a_loss(method: str) -> bool:
    from swift.megatron.trainers import dpo_trainer, kto_trainer

    functions = {
        'dpo': (dpo_trainer.MegatronDPOTrainer.loss_func, dpo_trainer.DummyDPOTrainer.dpo_loss),
        'kto': (kto_trainer.MegatronKTOTrainer.loss_func, kto_trainer.DummyKTOTrainer.kto_loss),
    }[method]
    return not all(user_code.is_known(file) for function in functions for file in user_code.files_of(function))


def _warn_of_limits(args: Arguments) -> None:
    if args.loss_type in ('aot', 'aot_unpaired') and args.micro_batch_size == 1 and not args.packing:
        logger.warning(
            f'--loss_type {args.loss_type} sorts the pairs of a micro-batch, so with one pair it is the sigmoid loss. '
            'Raise --micro_batch_size.'
        )
    if args.loss_type == 'bco_pair' and not args.finetune:
        logger.warning("Checkpoints do not hold --loss_type bco_pair's mean reward, so it starts again from here.")


@PATCH.wraps(f'{_DPO}:MegatronDPOTrainer.loss_func')
def count_tokens(
    original: Original[T], self: Trainer, output_tensor: Tensor, *, labels: Tensor, packed_seq_params: PackedSeqParams
) -> T:
    needed = self.args.loss_type in _NEED_LENGTHS
    state = run_state.of(self.dummy_dpo_trainer)
    state.counts_response_lengths = True
    state.response_lengths = loss_types.answer_lengths(labels, packed_seq_params) if needed else None
    return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)


@PATCH.wraps('swift.rlhf_trainers.dpo_trainer:DPOTrainer.dpo_loss')
def pass_the_type_on(original: Original[T], self: Any, *logps: Tensor, **named: object) -> T:
    """`swift rlhf` and plugins that name a type themselves are left alone."""
    state = run_state.peek(self)
    untyped = len(logps) == 4 and not named and state.counts_response_lengths
    if not untyped or self.loss_type not in DPO_LOSSES:
        return original(self, *logps, **named)
    return loss_types.compute(original, self, list(logps), state.response_lengths)
