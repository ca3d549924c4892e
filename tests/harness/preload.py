"""Imported once by the fork server, so that a forked rank starts in milliseconds."""

import gc

from swift.megatron import megatron_rlhf_main  # noqa: F401
from swift.megatron.trainers import MegatronDPOTrainer  # noqa: F401

from swift_guard.preflight.rehearsal.ranks import fork_the_checkpoint_helper

fork_the_checkpoint_helper()
gc.freeze()  # upstream collects garbage often, and would walk these modules each time
