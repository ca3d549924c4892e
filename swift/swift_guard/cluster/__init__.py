"""Ranks talking outside collectives, through the rendezvous store, so that nobody waits on the dead."""
