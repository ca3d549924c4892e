"""Measure how fast a job trains, find the rank that slows it down, and record where its time goes.

These patches only observe. They add no device sync and no collective to a step, and their errors do not reach the job.
The user's guide is docs/performance.md.

Throughput in the log (start reading here):
    patch_throughput.py   connects the files below to the trainer's events
    meter.py              counts one rank's tokens and seconds
    replica_counts.py     sends each data-parallel replica's counts to the last rank
    log_metrics.py        turns the counts into tokens per second, MFU and the time left

Slow ranks:
    patch_slow_ranks.py   connects the files below to the trainer's events
    step_timer.py         times the parts of a step with device events
    exchange.py           sends those times to the last rank, which warns and writes swift_guard_ranks.json
    comparison.py         decides which ranks are slow, and why

Records of a run:
    hook_run_record.py    logs which patches are on, and writes swift_guard.json
    patch_timeline.py     writes swift_guard_timeline.jsonl
    reporting/            `swift-guard report`, which reads these files

Experiment trackers:
    patch_tracker_run.py  makes a resumed job continue its W&B or SwanLab run
    tracker_run.py        stores the run's id, and decides whether a launch continues that run
"""
