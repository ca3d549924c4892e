"""Compare the estimates of `swift-guard plan` with the memory use that ms-swift's example scripts state.

Usage: python -m scripts.compare_memory

The result goes into docs/check-a-job.md. Qwen's Omni models need the audio packages, which `make install AUDIO=1` adds.
"""

import posixpath
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from scripts.doc_sections import DOCS, collapsed, table, write_section
from swift_guard.preflight.job import EP, FIRST, LAST, PP, TP
from tests.harness import real_sizes
from tests.harness.checking import report
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE

# The script fails above these relative errors on the held-out examples.
MAX_MEDIAN_ERROR = 0.08
MAX_ERROR = 0.15
GIB = 2**30  # bytes
EXAMPLES_URL = 'https://github.com/modelscope/ms-swift/blob/3602360a562313afbf2ef6065fdf61f271a2c5b9/examples'
# The parts of the estimate that are counted from real tensors. The other parts are modelled.
COUNTED_PARTS = ['weights', 'gradients', 'optimizer', 'reference']

DEFAULT_FLAGS = {
    **OFFLINE,
    'dataset': 'some/data',
    'train_iters': 100,
    'packing': True,
    'sequence_parallel': True,
    'max_length': 8192,
    'global_batch_size': 16,
}
# Sets of flags that several examples share.
RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
PRECISION_AWARE = {'use_precision_aware_optimizer': True}
OFFLOAD = {**RECOMPUTE, **PRECISION_AWARE, 'optimizer_cpu_offload': True}
DPO = {**RECOMPUTE, 'rlhf_type': 'dpo', 'global_batch_size': 4}
KTO = {**RECOMPUTE, 'rlhf_type': 'kto', 'global_batch_size': 4}
LORA = {**RECOMPUTE, 'tuner_type': 'lora', 'global_batch_size': 4}
SHORT = {**RECOMPUTE, 'max_length': 2048}
CLASSIFIER = {'task_type': 'seq_cls', 'num_labels': 2, 'problem_type': 'single_label_classification'}
TOWER_RECOMPUTED = {'vit_gradient_checkpointing': True}


class Example(NamedTuple):
    """One of ms-swift's example scripts that states its memory use."""

    script: str  # relative to examples/megatron, without .sh
    model: str
    gpus: int
    published_gib: int  # per GPU
    flags: dict[str, Any]  # only those that affect memory


class Estimate(NamedTuple):
    """What `swift-guard plan` estimates for the pipeline stage of an example that needs the most memory."""

    example: Example
    layout: str
    peak_gib: float
    counted_gib: float

    @property
    def error(self) -> float:
        """Return the relative error, which is negative if the estimate is too low."""
        return self.peak_gib / self.example.published_gib - 1


# The constants of the estimate were fitted to these examples.
FITTED = [
    Example('base_to_chat', 'Qwen2.5-14B', 8, 65, {TP: 4}),
    Example('dense/72b_offload', 'Qwen2.5-72B', 8, 65, {**OFFLOAD, TP: 8}),
    Example(
        'fp8/benchmark',
        'Qwen3-14B',
        8,
        52,
        {**PRECISION_AWARE, TP: 4, 'exp_avg_dtype': 'bf16', 'exp_avg_sq_dtype': 'bf16'},
    ),
    Example('long_text', 'Qwen2.5-7B', 4, 50, {**RECOMPUTE, TP: 4, 'max_length': 32768, 'global_batch_size': 8}),
    Example(
        'mcore_bridge/full/moe',
        'Qwen3-30B-A3B',
        8,
        76,
        {**RECOMPUTE, TP: 4, EP: 4, PP: 2, FIRST: 25, 'global_batch_size': 4},
    ),
    Example('moe/deepseek_v3', 'Moonlight-16B-A3B', 8, 60, {**RECOMPUTE, EP: 4, PP: 2, LAST: 13}),
    Example('moe/moe', 'Qwen1.5-MoE-A2.7B', 8, 57, {**RECOMPUTE, EP: 4, PP: 2, LAST: 11}),
    Example('moe/qwen3_moe', 'Qwen3-30B-A3B', 16, 60, {**RECOMPUTE, EP: 8, PP: 2}),
    Example('moe/qwen3_moe_offload', 'Qwen3-30B-A3B', 4, 75, {**OFFLOAD, EP: 4}),
    Example('rlhf/dpo/moe', 'Qwen3-30B-A3B', 8, 46, {**OFFLOAD, **DPO, TP: 4, EP: 8}),
    Example('rlhf/dpo/packing', 'Qwen3-4B', 4, 28, {**DPO, TP: 4}),
    Example('rlhf/kto/dense', 'Qwen2.5-7B', 4, 43, {**KTO, TP: 4}),
    Example('rlhf/kto/moe', 'Qwen3-30B-A3B', 2, 48, {**KTO, EP: 2, 'tuner_type': 'lora'}),
]

# No constant of the estimate was fitted to these examples. If you fit a constant to one, move it to FITTED.
HELD_OUT = [
    Example('lora/mtp', 'GLM-4.5-Air', 4, 70, {**LORA, 'lora_rank': 32, 'mtp_num_layers': 1, TP: 4, EP: 4}),
    Example('mcore_bridge/full/dense', 'Qwen3-VL-8B', 2, 76, {**SHORT, TP: 2}),
    Example('mcore_bridge/lora/seq_cls', 'Qwen3-VL-8B', 2, 15, {**SHORT, **LORA, **CLASSIFIER, TP: 2}),
    Example('multimodal/dense/dpo', 'Qwen2.5-VL-7B', 4, 50, {**DPO, TP: 4}),
    Example('multimodal/dense/full', 'Qwen2.5-VL-7B', 2, 72, {**SHORT, TP: 2}),
    Example('multimodal/dense/lora', 'Qwen2.5-VL-7B', 2, 23, {**SHORT, **LORA}),
    Example(
        'multimodal/moe/full_dpo_offload',
        'InternVL3_5-30B-A3B',
        8,
        65,
        {**OFFLOAD, **DPO, 'optimizer_offload_fraction': 0.65, 'max_length': 16384, TP: 4, EP: 4, PP: 2, FIRST: 23},
    ),
    Example('multimodal/moe/lora', 'InternVL3_5-30B-A3B', 2, 43, {**SHORT, **LORA, EP: 2}),
    Example('multimodal/omni/dense', 'Qwen2.5-Omni-7B', 2, 75, {**RECOMPUTE, TP: 2, 'max_length': 4096}),
    Example('multimodal/omni/moe', 'Qwen3-Omni-30B-A3B', 2, 50, {**LORA, EP: 2, 'max_length': 4096}),
    Example('rlhf/rm/dense', 'Qwen2.5-VL-7B', 2, 70, {**RECOMPUTE, 'rlhf_type': 'rm', TP: 2}),
    Example('rlhf/rm/moe', 'Qwen3-30B-A3B', 2, 45, {**LORA, 'rlhf_type': 'rm', EP: 2}),
    Example(
        'seq_cls/full',
        'Qwen2.5-VL-7B',
        4,
        60,
        {**RECOMPUTE, **CLASSIFIER, TP: 2, 'micro_batch_size': 2, **TOWER_RECOMPUTED},
    ),
    Example('seq_cls/lora/train', 'Qwen3-30B-A3B', 2, 40, {**SHORT, **LORA, **CLASSIFIER, EP: 2}),
    Example('../models/glm-4.6v/flash', 'GLM-4.6V-Flash', 2, 90, {**SHORT, TP: 2}),
    Example('../models/glm-4.6v/mcore', 'GLM-4.6V', 4, 66, {**SHORT, **LORA, TP: 4, EP: 4}),
    Example('../models/qwen3_next/mcore', 'Qwen3-Next-80B-A3B', 8, 56, {**LORA, TP: 2, EP: 4, 'max_length': 4096}),
    Example('../train/cached_dataset/mcore', 'Qwen3-30B-A3B', 4, 48, {**LORA, 'lora_rank': 32, EP: 4}),
    Example('../train/flash_attention_3/mcore', 'Qwen3-30B-A3B', 4, 49, {**LORA, 'lora_rank': 32, EP: 4}),
]


def estimate_memory(example: Example, folder: Path) -> Estimate:
    """Run `swift-guard plan` on an example, with a config of the model's real size."""
    model_flags = in_process(real_sizes.build, example.model, folder / example.model)
    flags = {**DEFAULT_FLAGS, **model_flags, **example.flags}
    # Every job fits in a device of this size, so `plan` does not search for other layouts.
    plan = report('plan', flags, '--device', '1000GiB', ranks=example.gpus)
    assert plan['ok'], plan

    largest_stage = max(plan['stages'], key=lambda stage: stage['peak'])
    counted_bytes = sum(largest_stage['bytes'][part] for part in COUNTED_PARTS)
    estimate = Estimate(example, plan['layout'], largest_stage['peak'] / GIB, counted_bytes / GIB)
    print(f'{example.script}: {estimate.peak_gib:.1f} GiB, error {estimate.error:+.0%}', flush=True)
    return estimate


def median_error(estimates: list[Estimate]) -> float:
    return statistics.median(abs(estimate.error) for estimate in estimates)


def worst_error(estimates: list[Estimate]) -> float:
    return max((estimate.error for estimate in estimates), key=abs)


def estimates_table(estimates: list[Estimate]) -> list[str]:
    """Return a table with one row for each example."""
    rows = []
    for estimate in estimates:
        example = estimate.example
        path = posixpath.normpath(f'megatron/{example.script}.sh')
        link = f'[{example.script.removeprefix("../")}]({EXAMPLES_URL}/{path})'
        sizes = [example.published_gib, f'{estimate.peak_gib:.1f}', f'{estimate.counted_gib:.1f}']
        rows.append([link, example.model, estimate.layout, *sizes, f'{estimate.error:+.0%}'])
    return table(['Example', 'Model', 'Layout', 'Published', 'Estimated', 'Counted from tensors', 'Error'], rows)


def render(held_out: list[Estimate], fitted: list[Estimate]) -> list[str]:
    """Return the lines of the page's section: a summary, and then a table for each set of examples."""
    summary = []
    details = []
    for title, estimates in (('Held out', held_out), ('Used for fitting', fitted)):
        summary.append([title, len(estimates), f'{median_error(estimates):.0%}', f'{worst_error(estimates):+.0%}'])
        details += ['', *collapsed(f'{title}: each example, in GiB per GPU', estimates_table(estimates))]
    return [*table(['Examples', 'Number', 'Median error', 'Worst error'], summary), *details]


def main() -> None:
    """Write the tables, and fail if the estimate is too far off on the held-out examples."""
    with tempfile.TemporaryDirectory() as folder:
        fitted = [estimate_memory(example, Path(folder)) for example in FITTED]
        held_out = [estimate_memory(example, Path(folder)) for example in HELD_OUT]
    write_section(DOCS / 'check-a-job.md', 'memory', render(held_out, fitted))

    median = median_error(held_out)
    worst = worst_error(held_out)
    print(f'On the {len(held_out)} held-out examples, the median error is {median:.0%} and the worst is {worst:+.0%}.')
    if median > MAX_MEDIAN_ERROR or abs(worst) > MAX_ERROR:
        sys.exit(
            f'The estimate is not accurate enough. The median error may be at most {MAX_MEDIAN_ERROR:.0%}, and the '
            f'worst error at most {MAX_ERROR:.0%}. See the tables in docs/check-a-job.md.'
        )


if __name__ == '__main__':
    main()
