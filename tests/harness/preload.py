"""Imported once by the fork server, so that a forked rank starts in milliseconds."""

import gc

gc.disable()  # imports leave next to no garbage, and collecting slows them

from swift.megatron import megatron_rlhf_main  # noqa: E402, F401
from swift.megatron.trainers import MegatronDPOTrainer  # noqa: E402, F401

from swift_guard.preflight.rehearsal.ranks import fork_the_checkpoint_helper  # noqa: E402

fork_the_checkpoint_helper()
gc.freeze()  # upstream collects garbage often, and would walk these modules each time
gc.enable()
