"""What to do about failures that are known by their message. docs/troubleshooting.md is generated from this file."""

import re

# A message, as a user would search for it -> its pattern, and the advice.
REMEDIES = {
    'CUDA out of memory; NPU out of memory': (
        r'(CUDA|NPU) out of memory|OutOfMemoryError',
        'Lower `--micro_batch_size` or `--max_length`, use `--recompute_granularity full` or '
        '`--optimizer_cpu_offload true`, or split the model further. If much memory is reserved but unallocated, set '
        '`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.',
    ),
    'the host ran out of memory': (
        r'host ran out of memory|\bMemoryError|Cannot allocate memory',
        'Lower `--dataloader_num_workers`, `--dataset_num_proc` or `--optimizer_offload_fraction`, switch '
        '`--async_save` off, or ask the scheduler for more memory.',
    ),
    'No space left on device; Disk quota exceeded': (
        r'No space left on device|Disk quota exceeded|unexpected pos \d+ vs \d+',
        'Free space in `--output_dir` or set `--save_total_limit`, then resume. The unfinished checkpoint is ignored.',
    ),
    'The gradient is not finite; found NaN in local grad norm': (
        r'gradient is not finite|found (NaN|Inf) in',
        'Look at the named samples. If other samples fail too, lower `--lr` or lengthen the warm-up. If it is always '
        'the same rank, test its device. `SWIFT_GUARD_SKIP_NON_FINITE=N` skips up to N such steps.',
    ),
    'basic_string::_M_create': (
        r'basic_string::_M_create',
        'FlashAttention-3 was loaded twice. Leave the `flash-attn-*` patches on, and run `swift-guard doctor`.',
    ),
    'Expected out tensor to have dtype': (
        r'Expected out tensor to have dtype c10::(BFloat16|Half), but got float',
        'With `--use_megatron_fsdp` on megatron-core 0.16, pass `--gradient_accumulation_fusion false`.',
    ),
    'found at least two devices': (
        r'at least two devices|Could not compute stream ID',
        'A tensor is on the wrong device. In your own plugins, place tensors with `swift_guard.get_device()`.',
    ),
    'illegal memory access; device-side assert; aicore exception': (
        r'illegal memory access|device-side assert|(aicore|aivec|vector core) (exception|error)|\b5070(11|15|35)\b',
        'The stack shows only where the error was noticed. Repeat with `CUDA_LAUNCH_BLOCKING=1`, and check that no '
        'token id in the named samples lies beyond the vocabulary.',
    ),
    'uncorrectable ECC error; NVLink error': (
        r'uncorrectable (ECC|NVLink)|fallen off the bus|HBM MULTI BIT ECC|UCE ERROR',
        'The device is faulty. Take its node out of the job and resume.',
    ),
    'DataLoader worker is killed; SIGBUS': (
        r'DataLoader worker .* (is killed|exited unexpectedly)|killed by SIGBUS',
        'Usually `/dev/shm` or host memory is too small. Enlarge it, or lower `--dataloader_num_workers`.',
    ),
    'killed by SIGSEGV, SIGABRT, SIGILL or SIGFPE': (
        r'killed by SIG(SEGV|ABRT|ILL|FPE)',
        'Native code crashed under the innermost frame. Run `swift-guard doctor` on that node, and check that the '
        'library was built for the installed torch. If the same samples fail again, suspect them or their media.',
    ),
    'The launcher on node N was killed, or got a signal': (
        r'The launcher on .* which ended the job',
        'A user, the scheduler or the kernel ended the `megatron` command. If that was not intended, see the '
        "scheduler's log and `dmesg` on that node. To save a checkpoint first, send SIGTERM while the job trains.",
    ),
    'killed by SIGKILL': (
        r'killed by SIGKILL',
        "Something outside the job ended it. See the scheduler's log and `dmesg` on that node.",
    ),
    'No answer from ranks; Lost the rendezvous store': (
        r'No answer from rank|Lost the rendezvous store',
        "See that node's log and the scheduler's. Start the job again with `SWIFT_GUARD_RESUME=auto`.",
    ),
    'No checkpoint within the grace period': (
        r'within the grace period',
        "Raise `SWIFT_GUARD_GRACE`, and the scheduler's own limit, above one step plus one evaluation plus one save.",
    ),
    'No progress ... in _try_get_data()': (
        r'No progress.* in (_try_get_data|_get_data|_next_data)\(',
        'A data-loading worker is stuck, often on a media file or a URL. `--dataloader_num_workers 0` shows where.',
    ),
    'No progress ... all ranks wait': (
        r'No progress.*: all \d+ ranks wait',
        'Every rank reached the collective, so suspect the network or a device. Repeat with `NCCL_DEBUG=WARN`, and '
        'check `NCCL_SOCKET_IFNAME`.',
    ),
    'No progress': (
        r'No progress',
        'Start with the stack of the first rank named. If that work is only slow, raise `SWIFT_GUARD_HANG_TIMEOUT`.',
    ),
    'Connection reset by peer; NCCL or HCCL error; 507048, EI0002 or EI0006': (
        r'Connection (reset|closed) by peer|[NH]CCL|\b507048\b|\bEI000[26]\b',
        'No rank failed on its own, so suspect the network. Repeat with `NCCL_DEBUG=WARN`.',
    ),
}
ON_AN_NPU = {
    'PYTORCH_CUDA_ALLOC_CONF': 'PYTORCH_NPU_ALLOC_CONF',
    'CUDA_LAUNCH_BLOCKING': 'ASCEND_LAUNCH_BLOCKING',
    'NCCL_DEBUG=WARN': 'ASCEND_GLOBAL_LOG_LEVEL=2',
    'NCCL_SOCKET_IFNAME': 'HCCL_SOCKET_IFNAME',
}
_FROM_AN_NPU = re.compile(r'\b(NPU|HCCL|507\d{3}|EI000\d)\b')


def advice_for(text: str, device: str = '') -> str | None:
    advice = next((advice for pattern, advice in REMEDIES.values() if re.search(pattern, text)), None)
    if advice and (device == 'npu' or (device != 'cuda' and _FROM_AN_NPU.search(text))):
        return re.sub('|'.join(ON_AN_NPU), lambda found: ON_AN_NPU[found[0]], advice)
    return advice
