from swift_guard.cluster.identity import is_last_rank
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, user_code
from swift_guard.training import reference
from swift_guard.training.first_step import disagreement
from swift_guard.upstream import Arguments, Config

PATCH = Patch(
    group='convenience',
    fault='A DPO or KTO run whose reference differs from its policy by mistake trains on without a word.',
    retire_when='ms-swift checks its first loss.',
)


@PATCH.observes(events.TRAIN.before)
def compare_the_sources(call: events.TrainerCall) -> None:
    """Do this before the first step, because it reads the weight files."""
    trainer = call.trainer
    if trainer.state.iteration == 0 and trainer.args.rlhf_type in reference.METHODS and is_last_rank():
        run_state.of(trainer).reference_should_equal_policy = _should_be_equal(trainer.args, trainer.config)


@PATCH.observes(events.STEP.after)
def check_first_step(step: events.Step) -> None:
    """Read the metrics now, when the step has just read its gradient norm and the device is idle."""
    trainer = step.trainer
    args = trainer.args
    if step.number != 1 or not run_state.of(trainer).reference_should_equal_policy:
        return
    if user_code.in_methods(trainer, ('forward_step', 'loss_func')):  # a plugin's loss need not start at ln 2
        return
    plain = args.loss_type == 'sigmoid' and args.f_divergence_type == 'reverse_kl' and not args.rpo_alpha
    if problem := disagreement(step.metrics, plain_dpo_loss=plain):
        logger.warning(
            f'\n{"!" * 100}\nTHE REFERENCE MODEL LOOKS WRONG. It should equal the policy, but {problem}.\n'
            'Stop the job, and check the --ref_* flags, plugins and weights missing from the checkpoint.\n'
            f'{"!" * 100}'
        )


def _should_be_equal(args: Arguments, config: Config) -> bool:
    start = reference.loaded_policy(vars(args))
    trained_adapter = args.tuner_type != 'full' and start.flag
    # Dropout is random, and only the policy gets rows for new tokens.
    dropout = config.attention_dropout or config.hidden_dropout or (trained_adapter and args.lora_dropout)
    differs_by_design = args.reference_free or args.new_special_tokens or dropout
    return not differs_by_design and reference.named(vars(args)) in (None, start)
