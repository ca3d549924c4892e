"""Compare each architecture with transformers, in several ways of training it.

The comparison is the product's check `transformers`, with a tighter tolerance. Each architecture starts from a config
of a real size, which the product's own shrinker makes small.
"""

import dataclasses
import json
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from swift_guard import SwiftGuardError
from swift_guard.preflight import sandbox as sandboxes
from swift_guard.preflight.job import EP, TP
from swift_guard.preflight.rehearsal import data_sample, small_job, small_model
from swift_guard.preflight.rehearsal.transformers_check import check
from swift_guard.preflight.rehearsal.transformers_check.findings import Findings
from tests.harness import architectures, datasets
from tests.harness.checking import command
from tests.harness.ranks import in_process
from tests.harness.training import FP32, OFFLINE

TOLERANCE = 1e-4
# In this model's n-gram gate, transformers' own fp32 gradients differ from its fp64 gradients by up to 4e-4.
WIDER_TOLERANCES = {'qwen4_exp': 1e-3}
LONGEST_SAMPLE = 1 << 20  # tokens. The shrinker shortens every window that a sample of this length would cross
MAX_EXPERTS = 16  # the portable kernels loop over the experts, so the real numbers would take most of the time
_EXPERT_COUNT_KEYS = ('num_experts', 'n_routed_experts', 'moe_num_experts', 'num_local_experts')

LORA = {'tuner_type': 'lora'}
PADDED = {'padding_free': False}
PARALLEL = {TP: 2, 'sequence_parallel': True, EP: 2}  # EP is left out for a model without experts

# The columns of the table. Any two of the three choices (full or LoRA, padded or not, parallel or not) occur together.
CELLS = {
    'Full': {},
    'Full, padded, parallel': {**PADDED, **PARALLEL},
    'LoRA, padded': {**LORA, **PADDED},
    'LoRA, parallel': {**LORA, **PARALLEL},
}


EQUAL = 'equal'
WARNED = 'warned'  # the result differs, and the job itself warns of that difference
NOT_COMPARED = 'not compared'
DIFFERS = '**differs**'

NEEDS_OWN_CODE = "transformers has no class for it, or ms-swift needs its publisher's own code."

_WARNING_PREFIX = '[WARNING:swift-guard] '
_PEFT_WARNING = 'PEFT will leave out'


class Cell(NamedTuple):
    """The result of one way of training one architecture."""

    findings: Findings
    job_warnings: tuple[str, ...] = ()  # what swift-guard has logged in the job's ranks

    @property
    def text(self):
        """All that the check has to say. It is empty if the model agrees with transformers."""
        return self.findings.obstacle or ' '.join([*self.findings.faults, *self.findings.warnings])

    @property
    def status(self):
        if self.findings.obstacle:
            return NOT_COMPARED
        if not self.text:
            return EQUAL
        # The check quotes the job's warning about a config key, or about a tensor that was not loaded.
        if any(fault in self.job_warnings for fault in self.findings.faults):
            return WARNED
        only_peft_differs = all(line.startswith('PEFT') for line in self.findings.faults + self.findings.warnings)
        if only_peft_differs and any(warning.startswith(_PEFT_WARNING) for warning in self.job_warnings):
            return WARNED
        return DIFFERS


def _reduce_experts(config):
    """Reduce the numbers of experts and of their groups in place, and return whether the model has experts."""
    has_experts = False
    for key, value in config.items():
        if key.endswith('_config') and isinstance(value, dict):
            has_experts |= _reduce_experts(value)
        elif key in _EXPERT_COUNT_KEYS and value:
            config[key] = min(value, MAX_EXPERTS)
            has_experts = True
    if has_experts and (config.get('n_group') or 0) > 4:
        config.update(n_group=4, topk_group=2, num_experts_per_tok=4)
    return has_experts


def _compare_cells(model_type, cells, folder, config_values, rows, setup, build):
    """Do the work of `compare`, in a process that has the stack imported."""
    if setup:
        setup()
    build = build or partial(architectures.build, values=config_values)
    model_flags = build(model_type, folder / 'model')
    if not model_flags or model_type in architectures.WITH_THEIR_OWN_CODE:
        return dict.fromkeys(cells, Cell(Findings(obstacle=NEEDS_OWN_CODE)))
    config_file = folder / 'model/config.json'
    config = json.loads(config_file.read_text())
    has_experts = _reduce_experts(config)
    config_file.write_text(json.dumps(config))

    if rows is None and model_type in architectures.WITH_IMAGES:
        rows = datasets.image_rows(8, folder)
    flags = {
        **OFFLINE,
        **FP32,
        **model_flags,
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows or datasets.chat_rows(8)),
        'micro_batch_size': 2,
        'freeze_vit': False,
        'freeze_aligner': False,
    }
    os.environ.update(small_job.SMALL_MEDIA_VARIABLES)
    with sandboxes.entered(command(flags)) as (job, sandbox):
        os.environ.update(sandbox.cache_variables)
        try:
            return _compare_in_sandbox(job, sandbox, model_type, cells, has_experts)
        except SwiftGuardError as error:
            return dict.fromkeys(cells, Cell(Findings(obstacle=str(error))))
        finally:
            (folder / 'log').write_bytes(sandbox.log.read_bytes())


def _compare_in_sandbox(job, sandbox, model_type, cells, has_experts):
    job = sandbox.open_model(job)
    data = data_sample.take(job, sandbox, may_quote_rows=True)
    real_config = sandbox.processor.model_info.config
    job = job.changed(**{TP: 2})  # so that the small model's sizes can be divided
    folder = sandbox.folder / 'model'
    job, _ = small_model.write_config(job, real_config, folder, native_kernels=False, real_max_length=LONGEST_SAMPLE)
    job = sandbox.open_model(job.without(TP).changed(max_length=data.max_tokens))

    tolerance = WIDER_TOLERANCES.get(model_type, TOLERANCE)
    results = {}
    for name, flags in cells.items():
        cell_job = job.changed(**{**flags, **architectures.NEEDED_FLAGS.get(model_type, {})})
        if not has_experts:
            cell_job = cell_job.without(EP)
        if 'rlhf_type' in flags:
            cell_job = dataclasses.replace(cell_job, command='rlhf')
        earlier_lines = len(_log_lines(sandbox))
        findings = check.find_differences(
            cell_job.without('mcore_model'),
            data,
            sandbox,
            max_ranks=4,
            tolerance=tolerance,
            starts_from_mcore='mcore_model' in flags,
        )
        warnings = [line.partition(_WARNING_PREFIX)[2] for line in _log_lines(sandbox)[earlier_lines:]]
        results[name] = Cell(findings, tuple(filter(None, warnings)))
        if findings.obstacle and not flags:  # the other cells only add flags to a job that does not run
            return dict.fromkeys(cells, results[name])
    return results


def _log_lines(sandbox):
    return sandbox.log.read_text(errors='replace').splitlines()


def compare(model_type, folder, cells=None, *, config_values=None, rows=None, env=None, setup=None, build=None):
    """Return a `Cell` for each entry of `cells`, which maps a name to flags. The output is kept in FOLDER/log.

    `config_values` replaces the architecture's usual config. `setup` is called before anything is built. `build`
    replaces `architectures.build`.
    """
    Path(folder).mkdir(exist_ok=True)
    arguments = (model_type, cells or CELLS, Path(folder), config_values, rows, setup, build)
    return in_process(_compare_cells, *arguments, env=env, timeout=1800)


def compare_one(model_type, flags, folder, **options):
    """Return the `Cell` of one set of flags. `options` are those of `compare`."""
    return compare(model_type, folder, {'cell': flags}, **options)['cell']
