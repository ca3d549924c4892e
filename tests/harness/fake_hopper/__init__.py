"""An H200 node without the hardware: the real Transformer Engine, and flash-attention kernels that run on the CPU.

FAKE_FAULTS=flash_3:segfault,flash_2:wrong breaks kernels. FAKE_CALLS names a file that lists the kernels called.
"""

import shutil
from pathlib import Path

from tests.harness import pretend_installed, real_te

HERE = Path(__file__).parent
_SHIM = 'from {0} import *\nfrom {0} import _flash_attn_backward, _flash_attn_forward\n'


def install_fa3(folder, layout):
    """Install a fake FlashAttention-3. `layout` says under which of its two module names the interface is found."""
    interface = (HERE / 'fa3_interface.py').read_text()
    top_level, packaged, package_init = {
        'top-level': (interface, None, None),
        'packaged': (None, interface, None),
        'both': (interface, interface, None),
        'shim': (interface, _SHIM.format('flash_attn_interface'), ''),
        'reverse-shim': (_SHIM.format('flash_attn_3.flash_attn_interface'), interface, ''),
        'eager-package': (interface, interface, 'from .flash_attn_interface import flash_attn_func\n'),
    }[layout]
    (folder / 'flash_attn_3').mkdir(parents=True)
    files = {
        'flash_attn_interface.py': top_level,
        'flash_attn_3/flash_attn_interface.py': packaged,
        'flash_attn_3/__init__.py': package_init,
        'flash_attn_3/_C.py': '',
    }
    for name, source in files.items():
        if source is not None:
            (folder / name).write_text(source)
    pretend_installed(folder, 'flash-attn-3', '3.0.0b1')
    (folder / 'flash_attn_3-3.0.0b1.dist-info/top_level.txt').write_text('flash_attn_3\nflash_attn_interface')


def build_node(folder, te_version):
    """Return the import path of a node with this Transformer Engine, FlashAttention-2 and FlashAttention-3.

    FlashAttention-3's interface is there twice, as after following Transformer Engine's installation hint.
    """
    install_fa3(folder, 'both')
    (folder / 'flash_attn').mkdir()
    (folder / 'flash_attn/__init__.py').touch()
    shutil.copy(HERE / 'fa2_interface.py', folder / 'flash_attn/flash_attn_interface.py')
    (folder / 'flash_attn_2_cuda.py').write_text('varlen_bwd = None\n')
    pretend_installed(folder, 'flash-attn', '2.8.3')
    return folder, *real_te.import_path(te_version)
