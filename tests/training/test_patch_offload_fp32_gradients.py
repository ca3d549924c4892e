"""With partial offload, the fp32 weights that stay on the device are trained."""

from safetensors.numpy import load_file

from tests.harness.auditing import flagged
from tests.harness.real_te import NEW_TE
from tests.harness.reference import assert_matches, reference_history
from tests.harness.releases import needs_fault
from tests.harness.training import OFFLOAD, PRECISION_AWARE, without

pytestmark = needs_fault('offload-fp32-gradients')


def untrained(flags, run):
    """Return the names of the weights that training has not changed."""
    before = load_file(flags['model'] / 'model.safetensors')
    after = load_file(run.checkpoint(3) / 'model.safetensors')
    return [name for name in before if (before[name] == after[name]).all()]


def test_weights_that_stay_on_the_device_are_trained(sft, backend, tmp_path):
    plain = {**sft, 'train_iters': 3}
    flags = {**plain, **OFFLOAD, **PRECISION_AWARE}
    train = backend(NEW_TE).train
    assert untrained(flags, train(flags, tmp_path / 'unpatched', env=without('offload-fp32-gradients')))
    run = train(flags, tmp_path / 'patched')
    assert not untrained(flags, run)
    assert_matches(run, reference_history(plain))
    assert 'offload-fp32-gradients' in flagged(tmp_path / 'unpatched')
    assert 'offload-fp32-gradients' not in flagged(run)
