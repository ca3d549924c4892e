"""A damaged completion marker counts as damage, and only a later format counts as newer."""

import json
import shutil

import pytest

from swift_guard import SwiftGuardError
from swift_guard.run import completion, resume
from tests.harness import released


def unpack(archive, folder):
    """Return a released checkpoint, and a copy of it at a later step."""
    earlier = released.unpack(archive, folder) / 'out/checkpoint-2'
    return earlier, shutil.copytree(earlier, earlier.with_name('checkpoint-4'))


@pytest.fixture
def checkpoints(tmp_path):
    """Return two checkpoints, of which the later one has a marker that today's code wrote."""
    earlier, later = unpack(min(released.ARCHIVES.iterdir()), tmp_path)
    completion.finish(later, best={'step': 2, 'metric': 0.5}, job={'flags': {'lr': 1e-4}}, skipped_steps=[3])
    return earlier, later


def flip_each_bit(path):
    """Yield once for each bit of the file, while that bit is flipped."""
    intact = path.read_bytes()
    with path.open('r+b', buffering=0) as file:
        for position, byte in enumerate(intact):
            for bit in range(8):
                file.seek(position)
                file.write(bytes([byte ^ (1 << bit)]))
                yield f'bit {bit} of byte {position}'
            file.seek(position)
            file.write(bytes([byte]))


def test_no_flipped_bit_changes_what_a_marker_says(checkpoints):
    _, later = checkpoints
    intact = completion.marker(later)
    assert intact['complete']
    for where in flip_each_bit(later / completion.FILE_NAME):
        assert completion.marker(later) in ({}, intact), where


@pytest.mark.parametrize('archive', sorted(released.ARCHIVES.iterdir()), ids=lambda path: path.name)
def test_no_flipped_bit_makes_a_released_marker_newer_or_gets_its_checkpoint_deleted(archive, tmp_path):
    _, later = unpack(archive, tmp_path)
    assert completion.why_not_resumable(later) is None
    for where in flip_each_bit(later / completion.FILE_NAME):
        assert not completion.is_unfinished(later), where


def test_the_checkpoint_before_a_damaged_marker_is_chosen(checkpoints):
    earlier, later = checkpoints
    assert resume.newest_complete(later.parent, versioned=False) == later
    path = later / completion.FILE_NAME
    path.write_text(path.read_text().replace('format_version', 'format_wersion'))
    assert resume.newest_complete(later.parent, versioned=False) == earlier


def test_a_job_whose_only_checkpoint_has_a_damaged_marker_does_not_start_at_step_0(checkpoints):
    earlier, later = checkpoints
    shutil.rmtree(earlier)
    (later / completion.FILE_NAME).write_bytes(b'')
    with pytest.raises(SwiftGuardError, match='no intact checkpoint before it'):
        resume.newest_complete(later.parent, versioned=False)
    # Without the tracker file, the first save was cut off and nothing is lost.
    (later / completion.TRACKER).unlink()
    assert resume.newest_complete(later.parent, versioned=False) is None


@pytest.mark.parametrize('version', [2, 3, 10])
def test_a_later_format_is_refused(checkpoints, version):
    _, later = checkpoints
    content = completion.with_checksum({**completion.marker(later), 'format_version': version})
    (later / completion.FILE_NAME).write_text(json.dumps(content))
    with pytest.raises(SwiftGuardError, match='newer swift-guard'):
        resume.newest_complete(later.parent, versioned=False)
