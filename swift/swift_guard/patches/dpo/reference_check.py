from typing import Any

from swift_guard.cluster.identity import rank, world_size
from swift_guard.dpo import reference
from swift_guard.dpo.first_step import disagreement
from swift_guard.log import logger
from swift_guard.patching import Patch, user_code
from swift_guard.upstream import TRAINER, Arguments, Config, Original, Trainer

PATCH = Patch(
    group='convenience',
    fault='A DPO or KTO run whose reference differs from its policy by mistake trains on without a word.',
    retire_when='ms-swift checks its first loss.',
    outside=dict.fromkeys(('balance', 'dpo-syncs'), "the step's metrics are whole only after these"),
)


@PATCH.wraps(f'{TRAINER}.train_step')
def check_first_step(original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    result = original(self, train_data_iterator)
    args, metrics = self.args, result[0]
    first = self.state.iteration == 0 and args.rlhf_type in reference.METHODS
    # The step has just read its gradient norm, so the device is idle.
    if first and rank() == world_size() - 1 and _should_be_equal(args, self.config):
        if user_code.in_methods(self, ('forward_step', 'loss_func')):  # a plugin's loss need not start at ln 2
            return result
        plain = args.loss_type == 'sigmoid' and args.f_divergence_type == 'reverse_kl' and not args.rpo_alpha
        if problem := disagreement(metrics, plain_dpo_loss=plain):
            logger.warning(
                f'\n{"!" * 100}\nTHE REFERENCE MODEL LOOKS WRONG. It should equal the policy, but {problem}.\n'
                'Stop the job, and check the --ref_* flags, plugins and weights missing from the checkpoint.\n'
                f'{"!" * 100}'
            )
    return result


def _should_be_equal(args: Arguments, config: Config) -> bool:
    start = reference.loaded_policy(vars(args))
    trained_adapter = args.tuner_type != 'full' and start.flag
    # Dropout is random, and only the policy gets rows for new tokens.
    dropout = config.attention_dropout or config.hidden_dropout or (trained_adapter and args.lora_dropout)
    differs_by_design = args.reference_free or args.new_special_tokens or dropout
    return not differs_by_design and reference.named(vars(args)) in (None, start)
