"""Tell in which jobs the reference is not precomputed.

Each reason completes the sentence "SWIFT_GUARD_PRECOMPUTE_REFERENCE has no effect: ...".
"""

from swift_guard.patching import user_code
from swift_guard.upstream import Arguments, Dataset, Trainer


def obstacle(args: Arguments) -> str | None:
    """Return why the reference of a job with these flags cannot be precomputed, or None if it can."""
    if args.rlhf_type != 'dpo':
        return 'only the reference of DPO can be precomputed'
    if args.tuner_type == 'lora_llm':
        return 'with --tuner_type lora_llm, the reference shares a vision tower that is being trained'
    if args.streaming:
        return 'streamed data cannot be read in advance'
    if args.moe_expert_capacity_factor is not None:
        return "with --moe_expert_capacity_factor, a pair's result depends on the other pairs in its batch"
    return None


def _has_fixed_samples(dataset: Dataset) -> bool:
    """Return whether tokenise-once has stored all samples of the dataset, so that no fetch can give other tokens."""
    if hasattr(dataset, 'packed_idx'):  # a packed dataset wraps the samples
        dataset = dataset.dataset
    return hasattr(dataset, 'stores_every_sample') and dataset.stores_every_sample()


def risk(trainer: Trainer, train: Dataset, validation: Dataset) -> str | None:
    """Return how precomputing could stop this job or slow it down, or None. SWIFT_GUARD_FAST=1 takes no such risk."""
    args = trainer.args
    plugin = user_code.between_steps(trainer)
    if plugin:
        return f'the code in {plugin} runs between steps, and may need the reference model'
    for dataset in (train, validation):
        if dataset is not None and not _has_fixed_samples(dataset):
            return 'some pairs are encoded at each fetch, and a pair whose tokens change would stop the job'
    # A lazy job may use any pair, so all pairs are precomputed. The rule counts all of the job's steps, and not the
    # remaining ones, so that a resume decides as the first launch did.
    if args.lazy_tokenize and args.train_iters < len(train) // args.global_batch_size:
        return 'the run is shorter than an epoch, but with lazy tokenisation all pairs would be precomputed'
    return None
