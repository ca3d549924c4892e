"""What the audit says of each layout agrees with the unpatched results that docs/supported.md records. No job runs."""

import json

import pytest

import swift_guard.patches  # noqa: F401  # registers the declarations
from scripts.doc_sections import DOCS
from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.patching import Remedy, Topic
from tests.harness import tiny_models
from tests.matrix.bench import TRAINING
from tests.matrix.configurations import AXES, COUNT, FAMILIES, Configuration

# The matrix runs on the portable kernels.
RELEASES = {'ms-swift': '4.6.0', 'mcore-bridge': '1.6.5', 'transformer-engine': None, 'mindspeed': None}


def parse(name):
    """Return the configuration that has this name."""
    model, method, tuner, *words, optimizer = name.split()
    values = {'sp': 'sp' in words}
    for word in words:
        if word in AXES['batching']:
            values['batching'] = word
        elif word.startswith(('pp2-', 'recompute-')):
            axis, value = word.split('-')
            values[axis.removesuffix('2')] = value
        elif word != 'sp':
            values[word.removesuffix('2')] = 2
    configuration = Configuration(model, method, tuner, optimizer=optimizer, **values)
    assert str(configuration) == name
    return configuration


def recorded_results(release):
    """Return each configuration's cell in the column "Unpatched" of one release's table."""
    page = (DOCS / 'supported.md').read_text()
    section = page.split(f'BEGIN GENERATED matrix-{release}')[1].split('END GENERATED')[0]
    rows = section.split('| Configuration | Ranks | Unpatched |')[1].splitlines()[2:]
    results = {}
    for row in rows:
        if row.startswith('|'):
            name, _, unpatched = [cell.strip() for cell in row.split('|')[1:4]]
            results[parse(name)] = unpatched
    return results


def facts(configuration, release, folder):
    """Return the facts of a configuration's unpatched job, before it has trained."""
    family = FAMILIES[configuration.model]
    is_multimodal = family in tiny_models.VISION_MODELS
    if is_multimodal:
        config = {'model_type': family, 'text_config': tiny_models.VISION_MODELS[family]}
    else:
        config = {'model_type': family, **tiny_models.TEXT_MODELS[family]}
    (folder / 'config.json').write_text(json.dumps(config))

    is_dpo = configuration.method == 'dpo'
    flags = {
        **TRAINING,
        **configuration.flags(),
        'model': str(folder),
        'model_type': family,
        'is_multimodal': is_multimodal,
        'task_type': 'causal_lm',
        'tuner_type': configuration.tuner,
        'rlhf_type': 'dpo' if is_dpo else None,
        'calculate_per_token_loss': not is_dpo,
        'world_size': configuration.ranks,
    }
    return JobFacts(flags, Releases({**RELEASES, 'megatron-core': release}))


@pytest.mark.parametrize('release', ['0.16', '0.19'])
def test_the_audit_flags_exactly_the_layouts_that_were_wrong(release, tmp_path):
    results = recorded_results(release)
    assert len(results) >= COUNT
    for configuration, cell in results.items():
        audit = findings.examine(facts(configuration, release, tmp_path))
        faults = [fault for fault in audit.faults if fault.result.topic == Topic.LAYOUTS]
        patches = {fault.patch for fault in faults if fault.is_certain and fault.result.remedy == Remedy.TRAIN_AGAIN}
        assert len(patches) == len({fault.patch for fault in faults}), configuration
        assert bool(patches) == ('wrong' in cell), (configuration, cell, patches)

        # A fault of the norm alone leaves the gradients right.
        of_gradients = {patch for patch in patches if not patch.endswith('-grad-norm')}
        assert bool(of_gradients) == ('gradients' in cell), (configuration, cell, patches)
