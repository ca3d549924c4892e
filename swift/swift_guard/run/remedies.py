"""Advice for failures that can be recognized by their message.

Failure reports show the matching advice, and `make docs` copies all of it to docs/troubleshooting.md.
"""

import re

# Each key is a message as a user would search for it. Its value is a regular expression and the advice.
# The first match wins, so a specific pattern must come before a general one.
# Some patterns match swift-guard's own messages. Those patterns must also keep matching the reports of older releases.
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
        'Free some space on the disk of `--output_dir`, or set `--save_total_limit`. Then resume the job. The '
        'unfinished checkpoint is ignored.',
    ),
    'The gradient is not finite; found NaN in local grad norm': (
        r'gradient is not finite|found (NaN|Inf) in',
        'Check the samples that the report names. If other samples fail too, lower `--lr` or lengthen the warm-up. If '
        'the same rank fails every time, its device may be faulty, so try another node. '
        '`SWIFT_GUARD_SKIP_NON_FINITE=N` skips up to N steps whose gradient is not finite.',
    ),
    'basic_string::_M_create': (
        r'basic_string::_M_create',
        'FlashAttention-3 was probably loaded twice. Leave the `flash-attn-*` patches on, and run '
        '`swift-guard doctor`.',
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
        'The stack shows only where the error was noticed. Run the job again with `CUDA_LAUNCH_BLOCKING=1`. Also '
        'check that the samples in the report have no token id outside the vocabulary.',
    ),
    'uncorrectable ECC error; NVLink error': (
        r'uncorrectable (ECC|NVLink)|fallen off the bus|HBM MULTI BIT ECC|UCE ERROR',
        'The device is faulty. Remove its node from the job, and resume.',
    ),
    'DataLoader worker is killed; SIGBUS': (
        r'DataLoader worker .* (is killed|exited unexpectedly)|killed by SIGBUS',
        'Usually `/dev/shm` or the host memory is too small. Give the job more of both, or lower '
        '`--dataloader_num_workers`.',
    ),
    'killed by SIGSEGV, SIGABRT, SIGILL or SIGFPE': (
        r'killed by SIG(SEGV|ABRT|ILL|FPE)',
        'Native code crashed in a call from the innermost frame of the stack. Run `swift-guard doctor` on that node, '
        'and check that the library which that frame calls was built for the installed torch. If the job fails on the '
        'same samples again, check those samples and their media files.',
    ),
    'The launcher on node N was killed, or got a signal': (
        r'The launcher on .* which ended the job',
        'A user, the scheduler or the kernel ended the `megatron` command. If that was not intended, see the '
        "scheduler's log and `dmesg` on that node. To make a job save a checkpoint before it stops, send it SIGTERM "
        'while it trains.',
    ),
    'killed by SIGKILL': (
        r'killed by SIGKILL',
        "Something outside the job killed the rank. See the scheduler's log and `dmesg` on that node.",
    ),
    'No answer from ranks; Lost the rendezvous store': (
        r'No answer from rank|Lost the rendezvous store',
        "See the log of the node that does not answer, and the scheduler's log. Then start the job again with "
        '`SWIFT_GUARD_RESUME=auto`.',
    ),
    'No checkpoint within the grace period': (
        r'within the grace period',
        'Set `SWIFT_GUARD_GRACE` to more than the time for one step, one evaluation and one save. Also make the '
        'scheduler wait at least that long between SIGTERM and SIGKILL.',
    ),
    'No progress ... in _try_get_data()': (
        r'No progress.* in (_try_get_data|_get_data|_next_data)\(',
        'A data loading worker is stuck, often on a media file or a URL. To see where, run the job again with '
        '`--dataloader_num_workers 0`.',
    ),
    'No progress ... all ranks wait': (
        r'No progress.*: all \d+ ranks wait',
        'Every rank reached the collective, so the network or a device is probably at fault. Run the job again with '
        '`NCCL_DEBUG=WARN`, and check `NCCL_SOCKET_IFNAME`.',
    ),
    'No progress': (
        r'No progress',
        'Look at the stack of the first rank that the report names. If that rank is only slow, raise '
        '`SWIFT_GUARD_HANG_TIMEOUT`.',
    ),
    'Connection reset by peer; NCCL or HCCL error; 507048, EI0002 or EI0006': (
        r'Connection (reset|closed) by peer|[NH]CCL|\b507048\b|\bEI000[26]\b',
        'No rank failed on its own, so the network is probably at fault. Run the job again with `NCCL_DEBUG=WARN`.',
    ),
}

# The advice above names CUDA's variables. These are their equivalents on an Ascend NPU.
ON_AN_NPU = {
    'PYTORCH_CUDA_ALLOC_CONF': 'PYTORCH_NPU_ALLOC_CONF',
    'CUDA_LAUNCH_BLOCKING': 'ASCEND_LAUNCH_BLOCKING',
    'NCCL_DEBUG=WARN': 'ASCEND_GLOBAL_LOG_LEVEL=2',
    'NCCL_SOCKET_IFNAME': 'HCCL_SOCKET_IFNAME',
}
# Words and error codes that occur only in errors from an Ascend NPU.
_NPU_ERROR = re.compile(r'\b(NPU|HCCL|507\d{3}|EI000\d)\b')


def advice_for(text: str, device: str = '') -> str | None:
    """Return the advice for a failure's text, or None if the failure is not a known one."""
    for pattern, advice in REMEDIES.values():
        if not re.search(pattern, text):
            continue
        if _happened_on_npu(text, device):
            return _with_npu_variables(advice)
        return advice
    return None


def _happened_on_npu(text: str, device: str) -> bool:
    """Decide by the device if that is an accelerator, and otherwise by the failure's text."""
    if device in ('npu', 'cuda'):
        return device == 'npu'
    return bool(_NPU_ERROR.search(text))


def _with_npu_variables(advice: str) -> str:
    for cuda_variable, npu_variable in ON_AN_NPU.items():
        advice = advice.replace(cuda_variable, npu_variable)
    return advice
