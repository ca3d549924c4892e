"""The real FlashAttention-3 binary, with its interface installed twice, as on the reporter's node."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import pretend_installed

TORCH = '2.8'
# This release of xformers ships FlashAttention-3, built for that torch.
_CARRIER = 'xformers==0.0.32.post2'


def _binary():
    """Return the path of the binary. The first call downloads 340 MB into this Python environment."""
    folder = Path(sys.prefix, 'downloads', _CARRIER)
    if not folder.is_dir():
        pip = [sys.executable, '-m', 'pip', 'install', '--quiet', '--no-deps', '--no-compile', '--target', folder]
        subprocess.run([*pip, _CARRIER], check=True)
    return folder / 'xformers/flash_attn_3/_C.so'


def install(folder):
    """Install the binary and both copies of its interface in the folder, and return the folder."""
    interface = Path(__file__).with_name('interface.py')
    if checkout := os.environ.get('FLASH_ATTENTION'):
        interface = Path(checkout, 'hopper/flash_attn_interface.py')
    (folder / 'flash_attn_3').mkdir()
    (folder / 'flash_attn_3/_C.so').symlink_to(_binary())
    shutil.copy(interface, folder / 'flash_attn_interface.py')
    shutil.copy(interface, folder / 'flash_attn_3/flash_attn_interface.py')
    pretend_installed(folder, 'flash-attn-3', '3.0.0b1')
    return folder
