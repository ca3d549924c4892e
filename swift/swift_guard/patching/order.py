"""The order of patches that share an event, a wrapped function or an imported module.

Each list is outermost first: the first patch begins first and ends last. Every place that two patches share must be
listed here, and a test checks that. Hooks that are not listed, such as the portable backend, are innermost. An event's
listeners are outside any wrapper of the same function.
"""

from swift_guard.upstream import PIPELINE, TRAINER

_ARGUMENTS = 'swift.megatron.arguments'
_TRAINERS = 'swift.megatron.trainers'
_OPTIMIZER = 'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer'

# By the event's name. A comment gives the reason where the position matters.
OF_EVENTS: dict[str, tuple[str, ...]] = {
    'run': (
        'run-owner',  # a refused copy of the job writes nothing into the owner's folder
        'timeline',
        'watchdog',  # watches the wait of same-stack
        'run-record',  # a node publishes its versions before it waits for the other nodes' versions
        'same-stack',
    ),
    'construct': ('watchdog', 'aux-loss'),
    'build': (
        'query-norm-refusal',
        'fp16-overflow',
        'expert-gradients',  # labels the parameters that expert-grad-norm reads
        'sharded-grad-norm',
        'replicated-grad-norm',
        'lora-gradients',
        'ngram-gradients',
        'gated-delta-gradients',
        'expert-grad-norm',
        'router-bias-precision',
        'device-placement',  # redirects only upstream's own moves
    ),
    'load': (
        'whole-checkpoints',  # needs the step that resume-position restores
        'resume-schedule',  # needs the step too
        'resume-position',
        'resume-adam-step',
        'offload-checkpoint',
    ),
    'train': (
        'slow-ranks',  # waits for its last step times only after the watchdog has noted an error
        'preemption',
        'watchdog',  # watches what the patches below wait for or raise
        'background-saves',  # waits for a save before the watchdog learns of an error, and ends the job
        'whole-checkpoints',  # deletes unfinished checkpoints before the free space is counted
        'throughput',
        'balance',
        'shard-size',
        'fewer-merges',  # decides how many merged copies need room
        'output-dir-check',
        'offload-threads',
        'dataset-reader',
        'lean-head',
        'reference-check',
        'checkpoint-checksums',
        'gc-freeze',
    ),
    'ready': (
        'run-record',  # lists the speed options after each of them has decided
        'timeline',  # reads the meter that throughput creates
        'throughput',  # starts its clock after the reference's pass
        'skip-non-finite',
        'dpo-syncs',
        'keep-activations',
        'precompute-reference',
    ),
    'iteration': (
        'preemption',  # saves only when the watchdog has noted the step as finished
        'watchdog',
        'background-saves',
    ),
    'step': (
        'slow-ranks',  # reads the counts of throughput
        'timeline',  # reads them too
        'throughput',
        'reference-check',  # reads the metrics, which balance and dpo-syncs complete
        'skip-non-finite',  # raises an error that nan-origin need not explain again
        'balance',  # averages the metrics after dpo-syncs has summed them over the ranks
        'nan-origin',
        'gc-freeze',
        'fp16-overflow',
        'keep-activations',
        'dpo-syncs',
        'aux-loss',
    ),
    'forward': (
        'slow-ranks',  # all work of the rank counts towards its time
        'nan-origin',
    ),
    'fetch': (
        'nan-origin',
        'throughput',
        'slow-ranks',  # times the wait for the loader alone, without the counting
    ),
    'draw': ('watchdog', 'nan-origin'),  # only one of the two acts in a job
    'callback': ('watchdog', 'checkpoint-checksums'),  # the wait for a checksum task's lock is watched
    'evaluate': ('timeline', 'watchdog', 'throughput', 'keep-activations', 'whole-evaluation'),
    'save': (
        'preemption',
        'timeline',  # these three measure or watch the entire save
        'watchdog',
        'throughput',
        'keep-activations',
        'whole-checkpoints',  # marks the folder as unfinished before anything is written to it
        'background-saves',  # postpones the completion marker that whole-checkpoints writes
        'shard-size',
        'whole-adapter',
        'adapter-targets',
        'reference-model',
        'resume-replacements',
        'fewer-merges',  # turns off the merge that lora-merge would take over
        'lora-merge',
        'checkpoint-checksums',
    ),
    # The waits for the last save and for its checksums are watched.
    'finish': ('watchdog', 'background-saves', 'fewer-merges', 'checkpoint-checksums'),
}

# By the wrapped function, or by the module at whose import the hooks run.
OF_TARGETS: dict[str, tuple[str, ...]] = {
    'swift.megatron': ('backend-check', 'device-binding'),  # a missing accelerator is reported before binding fails
    'swift.megatron.utils.megatron_lm_utils': ('bridge-unwrap-model', 'device-placement'),
    'swift.cli.main:cli_main': ('mode', 'launcher-usage', 'launcher-signals'),
    f'{_ARGUMENTS}.megatron_base_args:MegatronBaseArguments.__post_init__': (
        'whole-checkpoints',  # an unfinished checkpoint is called unfinished, not damaged
        'checkpoint-checksums',
        'backend-check',
        'async-save-module',
    ),
    f'{_ARGUMENTS}.sft_args:MegatronSftArguments.__post_init__': (
        'given-flags',  # ignored-flags reads what it notes
        'loss-type',
        'ignored-flags',
        'auto-resume',
    ),
    # A second copy of the job is refused before it touches a checkpoint.
    f'{_ARGUMENTS}.sft_args:MegatronSftArguments._init_megatron_args': ('run-owner', 'auto-resume'),
    # Nothing is written before the job is stopped.
    f'{_ARGUMENTS}.sft_args:MegatronSftArguments._init_output_dir': ('resume-guard', 'output-dir-check'),
    # Only upstream's own code may see the flag that background-saves hides.
    f'{_ARGUMENTS}.megatron_args:MegatronArguments.__post_init__': ('attention-probe', 'background-saves'),
    f'{_ARGUMENTS}.megatron_args:MegatronArguments._init_attention_backend': ('flash-version-flag', 'attention-probe'),
    f'{_ARGUMENTS}.megatron_args:MegatronArguments.init_iters': ('whole-evaluation', 'job-checks', 'epoch-ends'),
    f'{PIPELINE}._prepare_dataset': (
        'dataset-once',  # only the preparing rank reads and writes
        'tokenise-once',
        'dataset-reader',
        'dataset-cache',
    ),
    # dataset-reader watches the lazy dataset that tokenise-once has chosen.
    f'{PIPELINE}._post_process_datasets': ('dataset-reader', 'tokenise-once'),
    'swift.dataset.utils:LazyLLMDataset.__getitem__': ('dataset-reader', 'auto-resume', 'resume-replacements'),
    'swift.dataset.loader:DatasetLoader._load_repo_dataset': ('dataset-once', 'dataset-reader'),
    f'{TRAINER}.prepare_model': (
        'mtp-refusal',  # a job is refused before it waits for the probe
        'fsdp-refusal',
        'lora-flags',
        'flash-attn-live-operators',
        'attention-probe',
    ),
    f'{TRAINER}.setup_model_training': ('placement-audit', 'flash-attn-live-operators'),
    f'{TRAINER}.train': ('placement-audit', 'flash-attn-live-operators'),
    f'{TRAINER}._prepare_data_iterator': (
        'share-prefix',  # balance needs to know whether prefixes are shared
        'balance',
        'whole-evaluation',
        'resume-position',
    ),
    f'{TRAINER}._prepare_batch': ('share-prefix', 'lean-head', 'varlen-check'),
    # resume-replacements needs upstream's own sampler, which the last two wrap.
    f'{TRAINER}._create_dataloader': ('resume-replacements', 'preemption', 'watchdog', 'nan-origin'),
    # resume-position iterates twice within one pass of the data loader.
    f'{_TRAINERS}.batch_sampler:MegatronPretrainingRandomSampler.__iter__': ('resume-replacements', 'resume-position'),
    f'{_TRAINERS}.utils:prepare_batch': (
        'lean-head',  # counts tokens before varlen-check passes its sequence boundaries to upstream
        'balance',
        'mask-on-device',
        'varlen-check',
    ),
    f'{_TRAINERS}.trainer:MegatronTrainer.loss_func': ('balance', 'loss-normalisation'),
    f'{_TRAINERS}.dpo_trainer:MegatronDPOTrainer.loss_func': (
        'balance',
        'loss-type',  # counts tokens by the boundaries on the device, which dpo-syncs replaces
        'dpo-syncs',
    ),
    f'{_TRAINERS}.dpo_trainer:MegatronDPOTrainer.forward_step': ('precompute-reference', 'fp32-model-access'),
    f'{_TRAINERS}.reward_trainer:MegatronRewardTrainer.forward_step': ('reward-margin', 'fp32-model-access'),
    f'{_TRAINERS}.rlhf_mixin:MegatronRLHFTrainer.prepare_model': ('reference-placement', 'reference-model'),
    f'{_TRAINERS}.rollout_mixin:MegatronRolloutMixin._load_teacher_model': ('reference-placement', 'device-placement'),
    f'{_TRAINERS}.gkd_trainer:MegatronGKDTrainer.prepare_model': ('reference-placement', 'device-placement'),
    'mcore_bridge.bridge.gpt_bridge:GPTBridge._set_state_dict': (
        'adapter-reload',  # loads the layer's own bias, for which the next one loads nothing
        'adapter-empty-bias',
        'router-adapter',
    ),
    'mcore_bridge.bridge.gpt_bridge:GPTBridge.export_weights': (
        'adapter-names',  # the next one must see the same names in the adapter and in the full model
        'whole-adapter',
    ),
    'mcore_bridge.bridge.gpt_bridge:GPTBridge.save_weights': ('weight-names', 'save-threads'),
    'mcore_bridge.bridge.gpt_bridge:GPTBridge._set_module': ('weight-names', 'host-copies'),
    'mcore_bridge.bridge.gpt_bridge:GPTBridge._set_mlp_state': ('mlp-names', 'expert-layout'),
    'mcore_bridge.model.modules.transformer_block:TransformerBlock._checkpointed_forward': (
        'keep-activations',
        'recompute-padding',
    ),
    'mcore_bridge.model.gpt_model:GPTModel._postprocess': (
        'lean-head',  # supplies the loss whose results the other two weigh and keep
        'balance',
        'mtp-context-parallel',
    ),
    'swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint': (
        'resume-virtual-stages',
        'resume-rng',
        'resume-layout',
        'reference-model',
        'lora-reshard',
        'moe-routing',
        'adapter-reload',
    ),
    'swift.megatron.model.utils:get_mcore_model': ('model-config', 'score-head'),
    f'{_OPTIMIZER}._set_main_param_and_optimizer_states': (
        'resume-remainders',  # converts the tensor that offload-checkpoint then passes under a second name
        'resume-precision-aware',
        'resume-adam-step',
        'offload-checkpoint',
    ),
}


def position(order: tuple[str, ...], name: str) -> int:
    """Return a key that sorts patches outermost first. A patch that is not in `order` sorts last."""
    if name in order:
        return order.index(name)
    return len(order)
