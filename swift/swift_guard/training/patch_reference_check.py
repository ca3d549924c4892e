"""reference-check: warn if the first step of DPO or KTO shows that the reference differs from the policy.

Upstream: `MegatronRLHFTrainer.prepare_model` loads the reference model, and nothing compares it with the policy.

Problem: if the reference is wrong, for example because a plugin has changed it or its checkpoint lacks weights, the job
still trains to the end. The only sign is a first loss that is not ln 2.

Fix: where both models should be equal, check the first step's loss and rewards (see dpo_first_step.py), and log a
prominent warning if they are wrong. Training continues.
"""

from swift_guard.cluster.identity import is_last_rank
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, user_code
from swift_guard.training import dpo_first_step, reference
from swift_guard.upstream import Arguments, Config

PATCH = Patch(
    group='convenience',
    fault='A DPO or KTO run whose reference differs from its policy by mistake trains without any warning.',
    retire_when='ms-swift checks its first loss.',
)

_BANNER = '!' * 100


@PATCH.observes(events.TRAIN.before)
def decide_whether_to_check(call: events.TrainerCall) -> None:
    """Note whether the reference should equal the policy. This reads weight files, so it must not run in a step."""
    trainer = call.trainer
    if trainer.state.iteration == 0 and trainer.args.rlhf_type in reference.METHODS and is_last_rank():
        run_state.of(trainer).reference_should_equal_policy = _should_be_equal(trainer.args, trainer.config)


@PATCH.observes(events.STEP.after)
def check_first_step(step: events.Step) -> None:
    """Warn if the first step's metrics are wrong.

    The step has just read its gradient norm, so the device is idle, and reading the metrics adds no wait.
    """
    trainer = step.trainer
    args = trainer.args
    if step.number != 1 or not run_state.of(trainer).reference_should_equal_policy:
        return
    if user_code.in_methods(trainer, ('forward_step', 'loss_func')):  # A plugin's loss need not start at ln 2.
        return

    plain_dpo_loss = args.loss_type == 'sigmoid' and args.f_divergence_type == 'reverse_kl' and not args.rpo_alpha
    mismatch = dpo_first_step.describe_mismatch(step.metrics, plain_dpo_loss)
    if mismatch:
        logger.warning(
            f'\n{_BANNER}\n'
            f'THE REFERENCE MODEL LOOKS WRONG. It should equal the policy, but {mismatch}.\n'
            'Training continues, but you should stop the job. Check the --ref_* and --mcore_ref_* flags and your '
            "plugins, and check that the reference's checkpoint has all weights.\n"
            f'{_BANNER}'
        )


def _should_be_equal(args: Arguments, config: Config) -> bool:
    """Return whether the reference and the policy should give the same output in the first step."""
    policy = reference.initial_policy(vars(args))
    if args.reference_free:
        return False
    if args.new_special_tokens:  # Only the policy gets embedding rows for new tokens.
        return False

    # Dropout makes the policy's output random. LoRA's dropout matters only in a trained adapter, because a new
    # adapter's output is 0.
    if config.attention_dropout or config.hidden_dropout:
        return False
    loads_trained_adapter = args.tuner_type != 'full' and policy.flag
    if loads_trained_adapter and args.lora_dropout:
        return False

    explicit = reference.named_by_flags(vars(args))
    return explicit is None or explicit == policy
