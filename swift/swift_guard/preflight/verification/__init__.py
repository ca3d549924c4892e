"""`swift-guard verify`: check that a job trains correctly on its own nodes, devices and kernels.

The user runs the command on every node. The nodes connect to each other, and then train the small job of `rehearsal/`
on all the job's ranks. Start reading at `verify.py`.

    verify.py              Runs the checks in order, and puts the report together.
    cluster.py             Connects the nodes, and starts each node's ranks.
    stack.py               The check `stack`: all nodes have the same software, settings and flags.
    devices.py             The checks `devices` and `attention`: each device computes correctly.
    network.py             The checks `collectives` and `links`: communication is correct and not slow.

`devices.py` and `network.py` each have two halves. `measure` runs on every rank and returns JSON. `make_checks` runs on
node 0 with the results of all ranks.
"""
