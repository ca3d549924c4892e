"""Ask the audit about a job that has no run folder, as `plan` does."""

import json

import swift_guard.patches  # noqa: F401  # registers the declarations
from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases


def flagged_before_training(flags, patches=()):
    """Return the names of the patches whose fault a job with these flags would have, with only `patches` on."""
    as_saved = json.loads(json.dumps(flags, default=str))
    config = json.loads((flags['model'] / 'config.json').read_text())
    as_saved['is_multimodal'] = bool({'vision_config', 'thinker_config'} & config.keys())
    audit = findings.examine(JobFacts(as_saved, Releases(), record={'patches': list(patches)}))
    assert not audit.unchecked
    return {fault.patch for fault in audit.faults}
