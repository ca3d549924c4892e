"""The checks of `swift-guard doctor`: the installation, the device, the imports and the attention kernels."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from swift_guard import settings
from swift_guard.activation import installation
from swift_guard.attention import backends, fa3_layout, operators
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import IMPORT_SECONDS, Probe, Result, combine_device_results
from swift_guard.device import device_module, device_type
from swift_guard.patches import PATCHES
from swift_guard.patching import status
from swift_guard.placement.patch_backend_check import NO_ACCELERATOR
from swift_guard.preflight import ascend, changes
from swift_guard.preflight.checks import Check

UNUSABLE = 'unusable'  # starts the description of a device that cannot be queried
# The doctor is given no model, so it probes the attention kernels with these sizes.
TYPICAL_GEOMETRY = Geometry(heads=4, kv_heads=2, key_size=128, value_size=128)


def describe_device() -> str:
    """Return `cpu`, the kind, number and name of the accelerators, or `unusable` followed by the error."""
    try:
        if device_type() == 'cpu':
            return 'cpu'
        return f'{device_type()}: {device_module().device_count()} x {device_module().get_device_name(0)}'
    except Exception as error:  # the doctor must report a broken torch or torch_npu, and not crash with it
        return f'{UNUSABLE} ({type(error).__name__}: {error})'


def run_checks(device: str) -> Iterator[Check]:
    """Yield the result of each check as soon as it is known. `device` is the result of `describe_device`."""
    yield from _check_installation()
    for warning in installation.setting_warnings():
        yield Check('settings', 'warning', warning)
    yield from ascend.check_megatron_copies()
    yield from ascend.check_stack()

    # The remaining checks need a working device.
    if device.startswith(UNUSABLE):
        yield Check('device', 'fault', f'The device is {device}. Check the driver, and that torch was built for it.')
        return
    if device == 'cpu' and not settings.on_cpu():
        yield Check('device', 'fault', NO_ACCELERATOR)
        return
    yield from _check_fa3_copies()
    yield from _check_imports_and_kernels()


def _check_installation() -> Iterator[Check]:
    """Check that jobs start with swift-guard active, and that it supports the installed ms-swift."""
    problems = installation.installation_problems()
    if problems:
        yield Check('installation', 'fault', ' '.join(problems))
        return
    yield Check('installation', 'ok', 'Jobs start with the patches active.')
    yield from _check_patches()

    for warning in (installation.caution(), changes.incompatibility(changes.CHECKING)):
        if warning:
            yield Check('ms-swift', 'warning', warning)


def _check_patches() -> Iterator[Check]:
    """List the patches that are on, and give the reason for each patch that is off."""
    patches_off = status.off_patches(PATCHES)
    names_on = [patch.name for patch in PATCHES if patch.name not in patches_off]
    yield Check('patches', 'ok', f'{len(names_on)} of {len(PATCHES)} are on: {", ".join(names_on) or "none"}.')
    for name, patch_status in patches_off.items():
        yield Check(name, 'ok' if patch_status.expected else 'warning', f'The patch is off. {patch_status.reason}')


def _check_fa3_copies() -> Iterator[Check]:
    """Warn if FlashAttention-3's Python interface is installed twice."""
    copies = [spec.origin for spec in fa3_layout.full_copies().values()]
    if len(copies) > 1:
        kind = 'different' if fa3_layout.copies_differ() else 'identical'
        yield Check(
            'flash_3 files',
            'warning',
            f"There are two {kind} copies of FlashAttention-3's interface: {copies[0]} and {copies[1]}. "
            f'swift-guard loads the first. {operators.REMEDY}',
        )


def _check_imports_and_kernels() -> Iterator[Check]:
    """Import the Megatron stack in a child process, which may crash or hang. Then check what the child loaded."""
    with tempfile.TemporaryDirectory() as folder:
        report_path = Path(folder, 'report')
        command = [sys.executable, '-m', 'swift_guard.preflight.import_check', str(report_path)]
        try:
            child = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=IMPORT_SECONDS)
        except subprocess.TimeoutExpired:
            yield Check(
                'imports',
                'fault',
                f'Importing swift.megatron did not finish within {IMPORT_SECONDS} s. '
                'To see where it waits, run `python -c "import swift.megatron"` and press Ctrl-C.',
            )
            return
        if not report_path.exists():
            error_lines = child.stderr.strip().splitlines() or ['no message']
            yield Check(
                'imports',
                'fault',
                f'Importing swift.megatron failed with exit code {child.returncode} ({error_lines[-1]}). '
                'For the traceback, run `python -X faulthandler -c "import swift.megatron"`.',
            )
            return
        report = json.loads(report_path.read_text())

    yield Check('imports', 'ok', 'The Megatron stack can be imported with the patches that are on.')
    yield _check_operators(report['stale'])
    if report['fla']:
        yield Check(**report['fla'])
    if report['backends'] and device_type() != 'npu':
        yield from _check_attention_backends(report['backends'])


def _check_operators(stale_operators: list[str]) -> Check:
    """Report the flash-attention operators that are still referred to although torch has freed them."""
    if not stale_operators:
        return Check('operators', 'ok', 'No freed flash-attention operator is in use.')
    return Check(
        'operators',
        'fault',
        f'These flash-attention operators were freed but are still in use: {", ".join(stale_operators)}. '
        f'{operators.REMEDY}',
    )


def _probe_on_every_device(backend: str) -> Result:
    """Probe one attention backend on all devices of this machine at once, and return the worst result."""
    kind = device_type()
    devices = ['cpu']
    if kind != 'cpu':
        devices = [f'{kind}:{index}' for index in range(device_module().device_count())]
    probes = [Probe(backend, TYPICAL_GEOMETRY, device) for device in devices]
    return combine_device_results([probe.result() for probe in probes])


def _check_attention_backends(installed_backends: list[str]) -> Iterator[Check]:
    """Yield a check for each backend, and one more fault if none of them works."""
    results = [_probe_on_every_device(backend) for backend in installed_backends]
    for backend, result in zip(installed_backends, results, strict=True):
        # A probe's detail is a sentence without its subject, such as "crashed with SIGSEGV".
        if result['status'] == 'failed':
            yield Check(backend, 'fault', f'The kernel {result["detail"]}. To fix this, {backends.remedy(backend)}.')
        elif result['status'] == 'passed':
            yield Check(backend, 'ok', 'Packed attention matches an fp32 reference, forward and backward.')
        else:
            yield Check(backend, 'warning', f'The kernel {result["detail"]}.')

    if not any(result['status'] == 'passed' for result in results):
        yield Check('attention', 'fault', f'No attention backend works. To get one, {backends.remedy("flash")}.')
