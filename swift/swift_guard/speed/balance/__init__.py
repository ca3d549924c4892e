"""Deal each step's rows over ranks and micro-batches by their cost: see docs/balancing.md."""
