"""Prepare the datasets on one rank per cache, and share the result with the other ranks.

A *leader* is a rank that prepares the data. A *follower* is a rank that opens its leader's files read-only. With a
cache on shared storage, rank 0 is the only leader.

    preparation.py    Start here: the protocol from beginning to end.
    election.py       Chooses the leaders.
    handover.py       Passes the datasets from a leader to its followers.
    comparison.py     Checks that all nodes hold the same data.
"""
