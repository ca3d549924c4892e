"""Communication between ranks without collectives, and the helper processes that go with it.

A rank that waits in a collective cannot tell a slow peer from a dead one. This package communicates through torch's
rendezvous store instead: the key-value server on node 0 that the ranks use to find each other.

Start with the barrier, which lets the ranks wait while rank 0 prepares the datasets:

    barrier.py      a barrier that stops every rank, with the reason, when one rank fails or dies
    heartbeat.py    the process with which the barrier notices a dead rank
    progress.py     shows the working rank's progress on the nodes that wait

The rendezvous store:

    store.py        reads and writes JSON values and bytes
    link.py         a connection whose calls have a time limit
    attempt.py      separates the keys of ranks that torchrun has restarted from the old keys
    connections.py  keeps the number of connections within the open-file limit
    node_facts.py   exchanges each node's versions, patches and settings

The processes of one node:

    identity.py     this process's rank and node
    children.py     forks helper processes, and ends children whose parent has died
    leftovers.py    decides which processes may outlive the job
    mailbox.py      notes between the ranks and their launcher
    sigterm.py      whether this rank has been told to stop
    waiting.py      deadlines that pause while the job is suspended
"""
