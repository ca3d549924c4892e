"""The `swift-guard` command. The modules here parse options and print results, and the features do the work.

Start with main.py, which declares every subcommand and its options. Each subcommand is the module of the same name.
That module's docstring is the subcommand's help text, and its function `run` returns the exit code.

    Before a job    plan.py, rehearse.py, verify.py, data.py
    After a job     why.py, report.py
    This machine    patches.py, doctor.py, cache.py

output.py has the printing that the subcommands share.
"""
