"""Find out which wrong results apply to a job: to a past run, to a running job, or to a planned one.

Each patch declares its wrong results with `@PATCH.detects` (see patching/wrong_results.py). This package gives those
declarations the facts of a job, and words their answers. It only reads, and needs only the standard library.

    findings.py   Applies all declarations to one job. Start reading here.
    facts.py      `JobFacts`: what a declaration can ask about a job. Its parts are in the next three files.
    model.py      The model that the job trains.
    saved.py      A folder with weights, and what a run has written.
    releases.py   The releases of the libraries, recorded or assumed.
    unknown.py    The error for a fact that no file gives.
    runs.py       Finds the runs under a path, and reads a run's folder.
    live.py       Says which fixes matter for a job that is about to train.
    wording.py    The sentences that `audit`, `report`, `plan` and the log share.
"""
