"""A resume detects a damaged checkpoint, and uses the one before it."""

import json
import shutil

import pytest

from swift_guard.checkpoints import checksums
from swift_guard.run import completion
from tests.harness import faults, long
from tests.harness.training import logged_steps, resume_flags, train, without

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}
OFF = without('checkpoint-checksums')


@pytest.fixture(scope='module')
def uninterrupted(resumable, tmp_path_factory):
    return train(resumable, tmp_path_factory.mktemp('uninterrupted') / 'out', nodes=2, env=AUTO)


@pytest.fixture
def stopped(uninterrupted, tmp_path):
    """Return the output folder of a run that has stopped, with checkpoints of steps 2 and 4."""
    out = shutil.copytree(uninterrupted.checkpoint(5).parent, tmp_path / 'out', symlinks=True)
    shutil.rmtree(out / 'checkpoint-5')
    return out


def zero_a_shard(checkpoint):
    shard = max(checkpoint.glob('iter_*/*.distcp'))
    shard.write_bytes(bytes(shard.stat().st_size))


def flip_a_bit(checkpoint):
    shard = max(checkpoint.glob('iter_*/*.distcp'), key=lambda path: path.stat().st_size)
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 0x40
    shard.write_bytes(content)


@pytest.mark.parametrize('damage', [flip_a_bit, long(zero_a_shard)])
def test_a_resume_falls_back_from_a_damaged_checkpoint(resumable, uninterrupted, stopped, damage):
    damage(stopped / 'checkpoint-4')
    unpatched = train(resumable, stopped, faults.in_step(5, faults.explode), nodes=2, env=AUTO | OFF)
    assert f'Resuming from {stopped}/checkpoint-4.' in unpatched.job.output
    output = train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert 'has changed since it was saved' in output
    assert f'Resuming from {stopped}/checkpoint-2.' in output
    assert [step['loss'] for step in logged_steps(stopped)[-3:]] == uninterrupted.losses[2:]


def test_the_job_stops_if_every_checkpoint_is_damaged(resumable, stopped, tmp_path):
    for step in (2, 4):
        zero_a_shard(stopped / f'checkpoint-{step}')
    assert 'no intact checkpoint before it' in train(resumable, stopped, env=AUTO).job.errors[0]
    manual_resume = resume_flags(resumable, stopped / 'checkpoint-2')
    assert 'Cannot resume from --mcore_model' in train(manual_resume, tmp_path / 'other').job.errors[0]


def test_a_checkpoint_from_before_checksums_resumes(resumable, uninterrupted, stopped):
    path = stopped / 'checkpoint-4' / completion.FILE_NAME
    marker = json.loads(path.read_text())
    assert marker.pop(checksums.KEY).keys() == marker['sizes'].keys()
    del marker[completion.OWN_CHECKSUM]
    del marker['record']
    path.write_text(json.dumps({**marker, 'job': {name: marker['job'][name] for name in ('origin', 'files')}}))
    assert 'checkpoint-4.' in train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert logged_steps(stopped)[-1]['loss'] == uninterrupted.losses[-1]


@pytest.mark.long
def test_a_resume_falls_back_from_a_flipped_bit_in_the_marker(resumable, uninterrupted, stopped):
    path = stopped / 'checkpoint-4' / completion.FILE_NAME
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    output = train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert completion.DAMAGED_MARKER in output
    assert f'Resuming from {stopped}/checkpoint-2.' in output
    assert [step['loss'] for step in logged_steps(stopped)[-3:]] == uninterrupted.losses[2:]
