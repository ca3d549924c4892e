"""Measure the options that leave work out: shared prefixes, kept activations, and all options together.

The models have Qwen3-8B's proportions, in which the output layer does a twelfth of the decoder's work.
"""

import os
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.balance import MAX_LENGTH, SIGMA, print_results
from scripts.bench.measuring import (
    TEMPLATE_TOKENS,
    Flags,
    Measured,
    Turns,
    layer_sizes,
    measure_steps,
    on_gpu,
    random_letters,
    result_of,
    run_in_turns,
    save_random_model,
)
from scripts.bench.trainers import ALLOCATOR, WITHOUT_SWIFT_GUARD, dtype_name, unset_torchrun_variables
from tests.harness import datasets
from tests.harness.ranks import Job, in_process
from tests.harness.training import FAST, KEPT, SHARED, as_unpatched

FULLY_RECOMPUTED = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
LORA = {'tuner_type': 'lora', 'lora_dropout': 0}
RESPONSE_TEMPLATE_TOKENS = 2  # the part of TEMPLATE_TOKENS that follows the response


class Pair(NamedTuple):
    """The tokens of a preference pair, with those that the template adds."""

    prompt: int
    chosen: int
    rejected: int

    @property
    def tokens(self) -> int:
        return 2 * self.prompt + self.chosen + self.rejected


def make_model(folder: Path, width_on_a_cpu: int) -> tuple[Flags, str]:
    """Save a random model, and return its flags and its description."""
    width, layers = (2048, 8) if on_gpu() else (width_on_a_cpu, 4)
    sizes = {**layer_sizes(width, layers), 'vocab_size': width * layers}
    return in_process(save_random_model, folder / 'model', sizes), f'{layers} layers of width {width}'


def draw_pairs(count: int, repeated_share: float, median: int, sigma: float) -> list[Pair]:
    """Return pairs of log-normal lengths, in each of which the second copy of the prompt is this share."""
    rng = random.Random(0)
    pairs: list[Pair] = []
    while len(pairs) < count:
        tokens = round(2 * median * rng.lognormvariate(0, sigma))
        prompt = round(repeated_share * tokens)
        chosen = round((tokens - 2 * prompt) * rng.uniform(0.3, 0.7))
        pair = Pair(prompt, chosen, tokens - 2 * prompt - chosen)
        if prompt > TEMPLATE_TOKENS and min(pair) > RESPONSE_TEMPLATE_TOKENS and prompt + max(pair[1:]) <= MAX_LENGTH:
            pairs.append(pair)
    return pairs


def make_rows(pairs: list[Pair]) -> list[dict[str, Any]]:
    rng = random.Random(0)
    rows = []
    for pair in pairs:
        question = random_letters(rng, pair.prompt - TEMPLATE_TOKENS + RESPONSE_TEMPLATE_TOKENS)
        chosen = random_letters(rng, pair.chosen - RESPONSE_TEMPLATE_TOKENS)
        rejected = random_letters(rng, pair.rejected - RESPONSE_TEMPLATE_TOKENS).upper()  # so it differs at once
        messages = [{'role': 'user', 'content': question}, {'role': 'assistant', 'content': chosen}]
        rows.append({'messages': messages, 'rejected_response': rejected})
    return rows


def repeated_share_of(pairs: list[Pair]) -> float:
    return sum(pair.prompt for pair in pairs) / sum(pair.tokens for pair in pairs)


def compare_sharing(repeated_share: float, folder: Path) -> None:
    """Time DPO on pairs of one length."""
    steps = 7
    pairs_per_step = 6
    model, description = make_model(folder, width_on_a_cpu=768)
    pairs = draw_pairs(steps * pairs_per_step, repeated_share, median=1800 if on_gpu() else 200, sigma=0)
    flags = {
        **model,
        'rlhf_type': 'dpo',
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', make_rows(pairs)),
        'max_length': MAX_LENGTH,
        'train_iters': steps,
        'micro_batch_size': pairs_per_step,
        'global_batch_size': pairs_per_step,
        'recompute_granularity': 'none',
    }
    results = run_in_turns(
        {'unpatched': (flags, as_unpatched()), 'shared': (flags, SHARED)}, folder, skip=1, on_one_core=not on_gpu()
    )

    allowed = 1 / (1 - repeated_share_of(pairs))
    reached = results['unpatched'].seconds / results['shared'].seconds / allowed
    print(f'DPO, {description}: {repeated_share_of(pairs):.0%} of the tokens are repeats')
    print_results(results)
    print(f'  {reached:.0%} of the speed-up of {allowed:.2f} that the repeats allow')


def compare_keeping(name: str, tuner_flags: Flags, folder: Path) -> None:
    """Time fully recomputed SFT on mixed lengths. The first steps, in which `auto` measures, are skipped."""
    steps = 18
    rows_per_step = 4
    model, description = make_model(folder, width_on_a_cpu=512)
    pairs = draw_pairs(steps * rows_per_step, repeated_share=0.25, median=250, sigma=SIGMA)
    rows = [{'messages': row['messages']} for row in make_rows(pairs)]
    flags = {
        **model,
        **FULLY_RECOMPUTED,
        **tuner_flags,
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows),
        'max_length': MAX_LENGTH,
        'train_iters': steps,
        'micro_batch_size': 2,
        'global_batch_size': rows_per_step,
    }
    results = run_in_turns(
        {'unpatched': (flags, as_unpatched()), 'kept': (flags, KEPT)}, folder, skip=2, on_one_core=not on_gpu()
    )
    print(f'{name} with full recomputation, {description}')
    print_results(results)


def train_with_trl(model: str, rows: list[Any], options: Flags, folder: Path, setup: Any) -> Measured:
    """Run TRL's DPOTrainer in this process on the text that ms-swift's template makes of these rows."""
    unset_torchrun_variables()
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    texts = []
    for row in rows:
        question, chosen = (message['content'] for message in row['messages'])
        prompt = f'<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n'
        texts.append({'prompt': prompt, 'chosen': f'{chosen}\n', 'rejected': f'{row["rejected_response"]}\n'})
    config = DPOConfig(
        **options,
        per_device_train_batch_size=1,  # a larger batch would be padded to its longest pair
        max_length=None,
        bf16=on_gpu(),
        dataloader_num_workers=0,
        save_strategy='no',
        report_to='none',
        output_dir=str(folder),
        optim='adamw_torch_fused',
        use_cpu=not on_gpu(),
        model_init_kwargs={'dtype': dtype_name()},
    )
    result = setup()
    DPOTrainer(model, args=config, train_dataset=Dataset.from_list(texts)).train()
    return result()


def compare_all_options(folder: Path) -> None:
    """Time the second epoch of fully recomputed DPO on mixed lengths, also in TRL."""
    steps_per_epoch = 3
    pairs_per_step = 16
    steps = 2 * steps_per_epoch
    model, description = make_model(folder, width_on_a_cpu=512)
    pairs = draw_pairs(steps_per_epoch * pairs_per_step, repeated_share=0.3, median=200, sigma=SIGMA)
    rows = make_rows(pairs)
    flags = {
        **model,
        **FULLY_RECOMPUTED,
        'rlhf_type': 'dpo',
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows),
        'max_length': MAX_LENGTH,
        'train_iters': steps,
        'micro_batch_size': 1,
        'global_batch_size': pairs_per_step,
    }
    contenders = {'unpatched': (flags, as_unpatched()), 'SWIFT_GUARD_FAST': (flags, FAST)}
    trl_variants = {
        'TRL, recomputed': {'gradient_checkpointing': True},
        'TRL, at its fastest': {'gradient_checkpointing': False, 'precompute_ref_log_probs': True},
    }

    total = len(contenders) + len(trl_variants)
    trl_jobs = {}
    for position, (name, options) in enumerate(trl_variants.items(), start=len(contenders)):
        turns = Turns(folder, position, total, steps)
        setup = partial(measure_steps, skip=steps_per_epoch, trim=False, turns=turns, average=statistics.mean)
        options = {**options, 'gradient_accumulation_steps': pairs_per_step, 'max_steps': steps}
        arguments = (str(model['model']), rows, options, folder / f'trl-{position}', setup)
        trl_jobs[name] = Job(train_with_trl, *arguments, env=WITHOUT_SWIFT_GUARD)
    results = run_in_turns(contenders, folder, skip=steps_per_epoch, others=len(trl_jobs))
    for name, job in trl_jobs.items():
        results[name] = result_of(job)

    print(
        f'Fully recomputed DPO, second epoch, {description}: {repeated_share_of(pairs):.0%} of the tokens are repeats'
    )
    print_results(results)


SECTIONS = {
    'prefix-45': partial(compare_sharing, 0.45),
    'prefix-25': partial(compare_sharing, 0.25),
    'keep-full': partial(compare_keeping, 'Full SFT', {}),
    'keep-lora': partial(compare_keeping, 'LoRA', LORA),
    'fast': compare_all_options,
}


def run(folder: Path, section: str | None = None) -> None:
    """Run the named section, or all sections."""
    os.environ.update(ALLOCATOR)  # for the processes that start from here on
    for name in [section] if section else SECTIONS:
        (folder / name).mkdir()
        SECTIONS[name](folder / name)
