"""Check a job's command line, and tell the user about flags that are mistyped, ignored or bound to crash the job.

The `megatron` command has several hundred flags. ms-swift accepts many that do nothing in Megatron training, and finds
other mistakes only after every rank has started. This feature reports them early and names the flag.

Start with patch_ignored_flags.py.

    patch_ignored_flags.py    Warns of flags that have no effect on this job.
        ledger.py             Lists every flag, by whether it works.
        effects.py            Has the rules that say when and why a flag has no effect.
        name_lists.py         Finds names in --target_modules and similar flags that match nothing in the model.
    patch_launcher_usage.py   Refuses an unknown command or flag before any rank starts.
        usage.py              Has the usage text, and finds unknown flags.
    patch_job_checks.py       Stops a job that has no steps, or whose flags would crash it later.

Two hooks stay active even with SWIFT_GUARD_DISABLE=all:

    hook_given_flags.py       Records which flags the user gave, in common/given.py.
    hook_mode.py              Implements SWIFT_GUARD_MODE, which checks a script's jobs and does not train them.
"""
