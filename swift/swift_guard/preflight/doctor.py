"""Checks of one machine's stack."""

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
from swift_guard.attention.probe import IMPORT_SECONDS, Probe, Result, on_one_node
from swift_guard.device import device_module, device_type
from swift_guard.patches import PATCHES
from swift_guard.patching import status
from swift_guard.placement.patch_backend_check import NO_ACCELERATOR
from swift_guard.preflight import ascend, changes
from swift_guard.preflight.checks import Check

UNUSABLE = 'unusable'
TYPICAL_GEOMETRY = Geometry(heads=4, kv_heads=2, key_size=128, value_size=128)


def describe_device() -> str:
    try:
        if device_type() == 'cpu':
            return 'cpu'
        return f'{device_type()}: {device_module().device_count()} x {device_module().get_device_name(0)}'
    except Exception as error:  # a broken torch or torch_npu is what the doctor is here to report
        return f'{UNUSABLE} ({type(error).__name__}: {error})'


def run_checks(device: str) -> Iterator[Check]:
    problems = installation.installation_problems()
    yield Check('installation', 'fault' if problems else 'ok', ' '.join(problems) or 'jobs start patched')
    if not problems:
        yield from _check_patches()
        for warning in filter(None, (installation.caution(), changes.incompatibility(changes.CHECKING))):
            yield Check('ms-swift', 'warning', warning)
    for warning in installation.setting_warnings():
        yield Check('settings', 'warning', warning)
    yield from ascend.check_megatron_copies()
    yield from ascend.check_stack()
    if device.startswith(UNUSABLE):
        yield Check('device', 'fault', f'It is {device}. Check the driver, and that torch was built for it.')
        return
    if device == 'cpu' and not settings.on_cpu():
        yield Check('device', 'fault', NO_ACCELERATOR)
        return
    yield from _check_fa3_copies()
    yield from _check_stack()


def _check_patches() -> Iterator[Check]:
    off = status.off_patches(PATCHES)
    on = [patch.name for patch in PATCHES if patch.name not in off]
    yield Check('patches', 'ok', f'{len(on)} of {len(PATCHES)} are on: {", ".join(on) or "none"}.')
    for name, found in off.items():
        yield Check(name, 'ok' if found.expected else 'warning', f'The patch is off. {found.reason}')


def _check_fa3_copies() -> Iterator[Check]:
    copies = [spec.origin for spec in fa3_layout.full_copies().values()]
    if len(copies) > 1:
        kind = 'different' if fa3_layout.copies_differ() else 'identical'
        detail = f'Two {kind} copies: {copies[0]}, which swift-guard loads, and {copies[1]}. {operators.REMEDY}'
        yield Check('flash_3 files', 'warning', detail)


def _check_stack() -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, 'report')
        command = [sys.executable, '-m', 'swift_guard.preflight.import_check', str(report)]
        try:
            child = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=IMPORT_SECONDS)
        except subprocess.TimeoutExpired:
            yield Check('imports', 'fault', f'Importing swift.megatron hung for {IMPORT_SECONDS} s.')
            return
        if not report.exists():
            last_line = (child.stderr.strip().splitlines() or ['no message'])[-1]
            yield Check('imports', 'fault', f'Importing swift.megatron ended with code {child.returncode}: {last_line}')
            return
        facts = json.loads(report.read_text())
    yield Check('imports', 'ok', 'the Megatron stack imports, with every patch that is on')
    if facts['stale']:
        yield Check('operators', 'fault', f'Freed operators are bound: {", ".join(facts["stale"])}. {operators.REMEDY}')
    else:
        yield Check('operators', 'ok', 'no freed flash-attention operator is bound')
    if facts['fla']:
        yield Check(**facts['fla'])
    if facts['backends'] and device_type() != 'npu':
        yield from _probe(facts['backends'])


def _on_every_device(backend: str) -> Result:
    kind = device_type()
    devices = [kind] if kind == 'cpu' else [f'{kind}:{index}' for index in range(device_module().device_count())]
    probes = [Probe(backend, TYPICAL_GEOMETRY, device) for device in devices]
    return on_one_node([probe.result() for probe in probes])


def _probe(installed: list[str]) -> Iterator[Check]:
    results = [_on_every_device(backend) for backend in installed]
    for backend, result in zip(installed, results, strict=True):
        if result['status'] == 'failed':
            yield Check(backend, 'fault', f'It {result["detail"]}. To fix it, {backends.remedy(backend)}.')
        elif result['status'] == 'passed':
            yield Check(backend, 'ok', 'packed attention matches fp32, forward and backward')
        else:
            yield Check(backend, 'warning', f'It {result["detail"]}.')
    if not any(result['status'] == 'passed' for result in results):
        yield Check('attention', 'fault', f'No backend passed. To get one, {backends.remedy("flash")}.')
