"""Imported once by the fork server, so that a forked rank starts in milliseconds."""

import gc
import multiprocessing
from importlib import import_module

from swift.megatron import megatron_rlhf_main  # noqa: F401
from swift.megatron.trainers import MegatronDPOTrainer  # noqa: F401

from swift_guard.patching.temporary import Overlay

# Megatron would spawn a helper for a rank's first save, which imports torch all over again.
checkpoint_writer = import_module('megatron.core.dist_checkpointing.strategies.filesystem_async')
checkpoint_writer.mp = Overlay(checkpoint_writer.mp, get_context=lambda _: multiprocessing.get_context('fork'))

gc.freeze()  # upstream collects garbage often, and would walk these modules each time
