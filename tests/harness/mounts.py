"""Mounts that only the calling process and its children see. They need root."""

import ctypes
import os
import shutil
import subprocess

import pytest

CLONE_NEWNS = 0x20000  # the flag for a new mount namespace, from <sched.h>
HOW_TO_GET_ROOT = 'Run it as root, and in a container add --privileged.'


def can_unshare(*options):
    """Return whether this process may create the namespaces that these options of `unshare` name."""
    if not shutil.which('unshare'):
        return False
    return subprocess.run(['unshare', *options, 'true'], capture_output=True).returncode == 0


needs_mounts = pytest.mark.skipif(
    not can_unshare('--mount'), reason=f'This test creates a mount namespace. {HOW_TO_GET_ROOT}'
)


def mount_privately(target, *arguments):
    """Move this process into a new mount namespace, and run `mount` with these arguments on the target."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    os.makedirs(target, exist_ok=True)
    subprocess.run(['mount', '--make-rprivate', '/'], check=True)
    subprocess.run(['mount', *arguments, target], check=True)
