"""tensor-pickles: a pickled tensor loads with torch 2.16 and megatron-core's restricted loader."""

from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.releases import needs, needs_fault
from tests.harness.training import without

pytestmark = [needs_fault('tensor-pickles'), needs('megatron.core:safe_load_from_bytes')]

# `all_gather_object` does this with a random state during a resume. tests/stacks/test_training.py tests the resume.
ROUND_TRIP = """
import swift, megatron.core, pickle, torch
print(pickle.loads(pickle.dumps(torch.arange(3))).tolist(), torch.storage._load_from_bytes.__name__)
"""


def test_a_tensor_survives_pickling_and_the_loader_stays_restricted():
    assert 'not in the zipfile format' in run_python(ROUND_TRIP, env={**CPU_ENV, **without('tensor-pickles')}).stderr
    assert run_python(ROUND_TRIP, env=CPU_ENV).stdout == '[0, 1, 2] safe_load_from_bytes\n'
