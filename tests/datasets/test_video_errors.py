"""A video that cannot be loaded is reported with its real cause: a missing decoder, or a damaged file."""

from importlib.util import find_spec

import pytest

from swift_guard.datasets import findings
from tests.datasets.test_lazy_rows import OFF, listed
from tests.harness import datasets
from tests.harness.media_models import SMALL_FRAMES, write_video
from tests.harness.preparing import prepare
from tests.harness.reading import chats
from tests.harness.training import train

# qwen-vl-utils chooses this reader by itself if it finds no decoder.
NO_DECODER = {'FORCE_QWENVL_VIDEO_READER': 'torchvision'}


def with_videos(flags, folder, paths):
    """Return the flags with a dataset that has a row for each path. None stands for a row of text."""
    rows = chats((f'Row {index}', 'A film.') for index in range(len(paths)))
    for row, path in zip(rows, paths, strict=True):
        if path is not None:
            row['videos'] = [str(path)]
    return {**flags, 'train_iters': 1, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows)}


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / 'noise.mp4')


@pytest.fixture
def torchvision_without_videos():
    import torchvision

    if hasattr(torchvision.io, 'read_video'):
        pytest.skip('This torchvision decodes videos itself.')


@pytest.mark.usefixtures('torchvision_without_videos')
def test_without_a_decoder_the_error_says_what_to_install(vision_sft, video, tmp_path):
    flags = with_videos(vision_sft, tmp_path, [video] * 4)
    assert 'max_length' in prepare(flags, tmp_path, env={**NO_DECODER, **OFF}).errors[0]
    message = prepare(flags, tmp_path, env=NO_DECODER).errors[0]
    assert findings.NO_VIDEO_DECODER in message
    assert 'pip install decord2' in message
    assert 'max_length' not in message


@pytest.mark.long
@pytest.mark.usefixtures('torchvision_without_videos')
def test_a_job_that_also_has_text_warns_that_it_skips_its_videos(vision_sft, video, tmp_path):
    run = train(with_videos(vision_sft, tmp_path, [None, None, video, None]), tmp_path / 'out', env=NO_DECODER)
    assert 'does not train on any row with a video file' in run.job.succeeded().output
    assert [row[:2] for row in listed(run.output_dir)] == [(3, findings.NO_VIDEO_DECODER)]


@pytest.mark.long
@pytest.mark.skipif(find_spec('decord') is None, reason='The `vision` extra is not installed.')
@pytest.mark.usefixtures('torchvision_without_videos')
def test_with_the_vision_extra_only_a_damaged_video_is_dropped(vision_sft, video, tmp_path):
    (tmp_path / 'cut.mp4').write_bytes(b'not a video')
    flags = with_videos(vision_sft, tmp_path, [video, video, tmp_path / 'cut.mp4', video])
    run = train(flags, tmp_path / 'out', env=SMALL_FRAMES)
    assert len(run.losses) == 1
    ((line, reason, detail),) = listed(run.output_dir)
    assert (line, reason) == (3, findings.UNREADABLE_MEDIA)
    assert 'read_video' not in detail
