"""One node's view of a shared folder, through FUSE, with one of the quirks that network file systems have.

Usage: python -m tests.harness.network_fs HABIT SHARED_FOLDER MOUNT_POINT
"""

import contextlib
import errno
import fcntl
import os
import subprocess
import sys
import threading
import time

from tests.harness import ROOT
from tests.harness.waiting import wait_until

HABITS = ('exclusive-create', 'stale-negative-lookups', 'node-local-flock', 'enolck')
LATENCY_SECONDS = 0.002
SLOW_WRITES = 'slow-writes'  # a further habit: all files together are written at a limited rate
SLOW_BYTES_PER_SECOND = 100_000_000


class _RateLimit:
    """Makes its callers wait, so that together they pass at most SLOW_BYTES_PER_SECOND."""

    CATCH_UP_SECONDS = 0.05  # a caller may make up for this much delay, so that FUSE's own time does not add to ours

    def __init__(self):
        self._lock = threading.Lock()
        self._free_at = 0.0

    def wait_for(self, size):
        with self._lock:
            start = max(self._free_at, time.monotonic() - self.CATCH_UP_SECONDS)
            self._free_at = start + size / SLOW_BYTES_PER_SECOND
            time.sleep(max(0, self._free_at - time.monotonic()))


def serve(habit, shared, mount_point):
    """Serve the shared folder at the mount point, until this process is terminated."""
    import mfusepy

    rate_limit = _RateLimit()

    def on_path(function):
        return lambda self, path, *args: function(shared + path, *args)

    class View(mfusepy.Operations):
        """Passes each operation on to the shared folder."""

        use_ns = True
        mkdir, rmdir, unlink, chmod = map(on_path, (os.mkdir, os.rmdir, os.unlink, os.chmod))

        def getattr(self, path, fh=None):
            stat = os.fstat(fh) if fh else os.lstat(shared + path)
            plain = {f'st_{name}': getattr(stat, f'st_{name}') for name in ('mode', 'nlink', 'size', 'uid', 'gid')}
            return {**plain, **{f'st_{kind}time': getattr(stat, f'st_{kind}time_ns') for kind in 'amc'}}

        def statfs(self, path):
            stat = os.statvfs(shared)
            return {name: getattr(stat, name) for name in ('f_bsize', 'f_frsize', 'f_blocks', 'f_bavail', 'f_namemax')}

        def readdir(self, path, fh):
            return ['.', '..', *os.listdir(shared + path)]

        def rename(self, old, new):
            os.rename(shared + old, shared + new)

        def symlink(self, path, target):
            os.symlink(target, shared + path)

        def readlink(self, path):
            return os.readlink(shared + path)

        def utimens(self, path, times=None):
            os.utime(shared + path)

        def truncate(self, path, length, fh=None):
            os.truncate(shared + path, length)

        def open(self, path, flags):
            return os.open(shared + path, flags)

        def create(self, path, mode, fi=None):
            time.sleep(LATENCY_SECONDS)
            exclusive = os.O_EXCL if habit in HABITS[:2] else 0
            return os.open(shared + path, os.O_RDWR | os.O_CREAT | exclusive, mode)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            if habit == SLOW_WRITES:
                rate_limit.wait_for(len(data))
            return os.pwrite(fh, data, offset)

        def release(self, path, fh):
            os.close(fh)

    def flock(self, path, fh, operation):
        if habit == 'enolck':
            raise mfusepy.FuseOSError(errno.ENOLCK)
        fcntl.flock(fh, operation)

    if habit != 'node-local-flock':  # without this operation the kernel locks within the one mount
        View.flock = flock
    negative_timeout = 1 if habit == 'stale-negative-lookups' else 0
    options = {}
    if habit == SLOW_WRITES and mfusepy.fuse_version_major == 2:
        options['big_writes'] = True  # libfuse 2 otherwise writes 4 KiB at a time, which is slower than the limit
    mfusepy.FUSE(View(), mount_point, foreground=True, negative_timeout=negative_timeout, **options)


def _skip_unless_fuse_can_run():
    # Imported here, so that the FUSE server, which runs this file, starts without pytest.
    import pytest

    from tests.harness.mounts import HOW_TO_GET_ROOT, can_unshare

    try:
        import mfusepy  # noqa: F401
    except (ImportError, OSError):  # it raises OSError if it finds no libfuse
        pytest.skip('This test needs mfusepy and libfuse. Run `make install`, and on Debian: apt install fuse3')
    if not os.access('/dev/fuse', os.R_OK | os.W_OK) or not can_unshare('--mount'):
        pytest.skip(f'This test opens /dev/fuse and creates a mount namespace. {HOW_TO_GET_ROOT}')


@contextlib.contextmanager
def mounted(habit, shared, mount_point):
    """Mount a view with one of HABITS for the duration of the block. Skip the test if FUSE cannot run here."""
    _skip_unless_fuse_can_run()
    for folder in (shared, mount_point):
        folder.mkdir(exist_ok=True)
    server = subprocess.Popen([sys.executable, '-m', __name__, habit, shared, mount_point], cwd=ROOT)
    try:
        wait_until(lambda: os.path.ismount(mount_point) or server.poll() is not None)
        assert server.poll() is None, 'FUSE did not start. This needs root and libfuse.'
        yield mount_point
    finally:
        server.terminate()
        server.wait()


if __name__ == '__main__':
    serve(*sys.argv[1:])
