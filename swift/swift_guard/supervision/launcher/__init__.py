"""The `megatron` command: run the ranks, pass signals on to them, and clean up after them.

The `launcher-signals` patch calls this package in place of upstream's `subprocess.run`. Start with command.py.

    command.py  runs torchrun inside this process, handles signals and chooses the exit code
    peers.py    what the launchers of different nodes tell each other
    reaper.py   the clean-up process, which ends what the job leaves running
    console.py  the output filter of the `quiet-console` patch
"""
