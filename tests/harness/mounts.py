"""Mounts that only the calling process and its children see. They need root."""

import ctypes
import os
import shutil
import subprocess

import pytest

CLONE_NEWNS = 0x20000

needs_mounts = pytest.mark.skipif(
    not shutil.which('unshare') or subprocess.run(['unshare', '-m', 'true'], capture_output=True).returncode != 0,
    reason='needs the right to create a mount namespace',
)


def mount_privately(target, *arguments):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    os.makedirs(target, exist_ok=True)
    subprocess.run(['mount', '--make-rprivate', '/'], check=True)
    subprocess.run(['mount', *arguments, target], check=True)
