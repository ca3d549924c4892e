"""End a job that has crashed or hung, say which rank caused it, and save a checkpoint on SIGTERM.

Each rank forks a watchdog process, and tells it through shared memory what it is doing. The watchdogs communicate
through the rendezvous store. When one of them raises an alarm, they diagnose the job together, write a failure report
and end their ranks. docs/troubleshooting.md describes this from the user's side.

Start with patch_watchdog.py, then read rank_monitor.py and watchdog.py.

In the rank:

    rank_monitor.py       starts the watchdog, and records the rank's phase and its first error
    samples.py            records which samples the rank is training on
    stack_sampler.py      a thread that records the rank's stack
    flight_recorder.py    finds the collective in which the rank waits

In the watchdog process:

    watchdog.py           the main loop
    activity.py           decides whether the job is making progress
    inspector.py          describes the rank's state, and kills the rank
    diagnosis.py          collects all ranks' statuses after an alarm, and distributes the report
    root_cause.py         decides from those statuses which rank caused the failure

In both:

    shared_state.py       the shared memory
    stack_dumps.py        the stacks that faulthandler writes when a rank crashes
    stacks.py             parses and shortens stacks

The other patches, and the files that they use:

    patch_preemption.py        saves on SIGTERM: stopping.py, signals.py, workers.py
    patch_nan_origin.py        says where a NaN began: non_finite.py
    patch_skip_non_finite.py   skips a step with a NaN: skipped_steps.py
    patch_same_stack.py        compares the nodes: stack_differences.py
    patch_restart_keys.py      lets restarted ranks connect to each other
    patch_launcher_signals.py  makes the `megatron` command pass signals on: launcher/
    patch_quiet_console.py     filters the console: launcher/console.py
"""
