"""Compare `swift-guard plan` with the memory that ms-swift's examples state, and write docs/memory-estimates.md."""

import posixpath
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from swift_guard.preflight.job import EP, FIRST, LAST, PP, TP
from tests.harness import ROOT, real_sizes
from tests.harness.checking import report
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE

MAX_MEDIAN_ERROR, MAX_ERROR = 0.08, 0.15
EXAMPLES = 'https://github.com/modelscope/ms-swift/blob/3602360a562313afbf2ef6065fdf61f271a2c5b9/examples'
SHARED = {**OFFLINE, 'dataset': 'some/data', 'train_iters': 100, 'packing': True, 'sequence_parallel': True}
SHARED.update(max_length=8192, global_batch_size=16)
FULL = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
AWARE = {'use_precision_aware_optimizer': True}
OFFLOAD = {**FULL, **AWARE, 'optimizer_cpu_offload': True}
DPO, KTO = ({**FULL, 'rlhf_type': method, 'global_batch_size': 4} for method in ('dpo', 'kto'))
LORA, SHORT = {**FULL, 'tuner_type': 'lora', 'global_batch_size': 4}, {**FULL, 'max_length': 2048}
CLASSES = {'task_type': 'seq_cls', 'num_labels': 2, 'problem_type': 'single_label_classification'}
TOWER_RECOMPUTED = {'vit_gradient_checkpointing': True}
# The script, its model, its GPUs, the GiB that it states, and those of its flags that bear on memory.
Figure = tuple[str, str, int, int, dict[str, Any]]
FITTED: list[Figure] = [
    ('base_to_chat', 'Qwen2.5-14B', 8, 65, {TP: 4}),
    ('dense/72b_offload', 'Qwen2.5-72B', 8, 65, {**OFFLOAD, TP: 8}),
    ('fp8/benchmark', 'Qwen3-14B', 8, 52, {**AWARE, TP: 4, 'exp_avg_dtype': 'bf16', 'exp_avg_sq_dtype': 'bf16'}),
    ('long_text', 'Qwen2.5-7B', 4, 50, {**FULL, TP: 4, 'max_length': 32768, 'global_batch_size': 8}),
    ('mcore_bridge/full/moe', 'Qwen3-30B-A3B', 8, 76, {**FULL, TP: 4, EP: 4, PP: 2, FIRST: 25, 'global_batch_size': 4}),
    ('moe/deepseek_v3', 'Moonlight-16B-A3B', 8, 60, {**FULL, EP: 4, PP: 2, LAST: 13}),
    ('moe/moe', 'Qwen1.5-MoE-A2.7B', 8, 57, {**FULL, EP: 4, PP: 2, LAST: 11}),
    ('moe/qwen3_moe', 'Qwen3-30B-A3B', 16, 60, {**FULL, EP: 8, PP: 2}),
    ('moe/qwen3_moe_offload', 'Qwen3-30B-A3B', 4, 75, {**OFFLOAD, EP: 4}),
    ('rlhf/dpo/moe', 'Qwen3-30B-A3B', 8, 46, {**OFFLOAD, **DPO, TP: 4, EP: 8}),
    ('rlhf/dpo/packing', 'Qwen3-4B', 4, 28, {**DPO, TP: 4}),
    ('rlhf/kto/dense', 'Qwen2.5-7B', 4, 43, {**KTO, TP: 4}),
    ('rlhf/kto/moe', 'Qwen3-30B-A3B', 2, 48, {**KTO, EP: 2, 'tuner_type': 'lora'}),
]
# No constant of the estimate was fitted to these. Keep it so: a figure that one is fitted to moves up.
HELD_OUT: list[Figure] = [
    ('lora/mtp', 'GLM-4.5-Air', 4, 70, {**LORA, 'lora_rank': 32, 'mtp_num_layers': 1, TP: 4, EP: 4}),
    ('mcore_bridge/full/dense', 'Qwen3-VL-8B', 2, 76, {**SHORT, TP: 2}),
    ('mcore_bridge/lora/seq_cls', 'Qwen3-VL-8B', 2, 15, {**SHORT, **LORA, **CLASSES, TP: 2}),
    ('multimodal/dense/dpo', 'Qwen2.5-VL-7B', 4, 50, {**DPO, TP: 4}),
    ('multimodal/dense/full', 'Qwen2.5-VL-7B', 2, 72, {**SHORT, TP: 2}),
    ('multimodal/dense/lora', 'Qwen2.5-VL-7B', 2, 23, {**SHORT, **LORA}),
    (
        'multimodal/moe/full_dpo_offload',
        'InternVL3_5-30B-A3B',
        8,
        65,
        {**OFFLOAD, **DPO, 'optimizer_offload_fraction': 0.65, 'max_length': 16384, TP: 4, EP: 4, PP: 2, FIRST: 23},
    ),
    ('multimodal/moe/lora', 'InternVL3_5-30B-A3B', 2, 43, {**SHORT, **LORA, EP: 2}),
    ('multimodal/omni/dense', 'Qwen2.5-Omni-7B', 2, 75, {**FULL, TP: 2, 'max_length': 4096}),
    ('multimodal/omni/moe', 'Qwen3-Omni-30B-A3B', 2, 50, {**LORA, EP: 2, 'max_length': 4096}),
    ('rlhf/rm/dense', 'Qwen2.5-VL-7B', 2, 70, {**FULL, 'rlhf_type': 'rm', TP: 2}),
    ('rlhf/rm/moe', 'Qwen3-30B-A3B', 2, 45, {**LORA, 'rlhf_type': 'rm', EP: 2}),
    ('seq_cls/full', 'Qwen2.5-VL-7B', 4, 60, {**FULL, **CLASSES, TP: 2, 'micro_batch_size': 2, **TOWER_RECOMPUTED}),
    ('seq_cls/lora/train', 'Qwen3-30B-A3B', 2, 40, {**SHORT, **LORA, **CLASSES, EP: 2}),
    ('../models/glm-4.6v/flash', 'GLM-4.6V-Flash', 2, 90, {**SHORT, TP: 2}),
    ('../models/glm-4.6v/mcore', 'GLM-4.6V', 4, 66, {**SHORT, **LORA, TP: 4, EP: 4}),
    ('../models/qwen3_next/mcore', 'Qwen3-Next-80B-A3B', 8, 56, {**LORA, TP: 2, EP: 4, 'max_length': 4096}),
    ('../train/cached_dataset/mcore', 'Qwen3-30B-A3B', 4, 48, {**LORA, 'lora_rank': 32, EP: 4}),
    ('../train/flash_attention_3/mcore', 'Qwen3-30B-A3B', 4, 49, {**LORA, 'lora_rank': 32, EP: 4}),
]


def estimate(model: str, ranks: int, flags: dict[str, Any], folder: Path) -> tuple[str, float, float]:
    """The layout, the peak in GiB, and how much of it was counted from tensors."""
    flags = {**SHARED, **in_process(real_sizes.build, model, folder / model), **flags}
    found = report('plan', flags, '--device', '1000GiB', ranks=ranks)
    assert found['ok'], found
    stage = max(found['stages'], key=lambda each: each['peak'])
    counted = sum(stage['bytes'][name] for name in ('weights', 'gradients', 'optimizer', 'reference'))
    return found['layout'], stage['peak'] / 2**30, counted / 2**30


def compare(figures: list[Figure], folder: Path) -> tuple[list[str], float, float]:
    """The lines of a table, the median error and the worst."""
    rows, errors = [], []
    for script, model, ranks, stated, flags in figures:
        layout, peak, counted = estimate(model, ranks, flags, folder)
        errors.append(peak / stated - 1)
        link = f'[{script.removeprefix("../")}]({EXAMPLES}/{posixpath.normpath(f"megatron/{script}")}.sh)'
        rows.append(f'| {link} | {model} | {layout} | {stated} | {peak:.1f} | {counted:.1f} | {errors[-1]:+.0%} |')
        print(script, rows[-1].partition(')')[2], flush=True)
    median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
    summary = f'Over these {len(rows)}, the median error is {median:.0%}, and the worst {worst:+.0%}.'
    head = ['| Example | Model | Layout | Published | Estimated | Of which counted | Error |', '|---' * 7 + '|']
    return [summary, '', *head, *rows, ''], median, worst


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fitted = compare(FITTED, Path(folder))[0]
        held_out, median, worst = compare(HELD_OUT, Path(folder))
    lines = [
        '<!-- Generated by `make compare-memory`. -->',
        '',
        '# Memory estimates against published figures',
        '',
        "`swift-guard plan` against the figures in ms-swift's examples, in GiB on one GPU.",
        '[Planning](planning.md#how-good-the-estimate-is) says how they were chosen.',
        *('', '## Figures that no constant was fitted to', '', *held_out),
        *('## Figures that the constants were fitted to', '', *fitted),
    ]
    (ROOT / 'docs/memory-estimates.md').write_text('\n'.join(lines))
    print(held_out[0])
    if median > MAX_MEDIAN_ERROR or abs(worst) > MAX_ERROR:
        sys.exit(f'The median error may be {MAX_MEDIAN_ERROR:.0%}, and the worst {MAX_ERROR:.0%}.')


if __name__ == '__main__':
    main()
