"""Run a job with a shrunken model. `rehearse` does so on CPU ranks, and `verify` on the job's own."""
