"""The names of the run's files that one feature writes and another one reads."""

DROPPED_ROWS = 'swift_guard_dropped_rows.jsonl'
SKIPPED_STEPS = 'swift_guard_skipped_steps.jsonl'
