"""The checks that run before a job is started: `plan`, `rehearse`, `verify`, `doctor` and `data`.

Each command runs in a process of its own, and training needs none of them. This package produces the reports, and
`cli/` prints them. The user's guide is docs/check-a-job.md.

`plan`, `rehearse` and `verify` take a job's command, and each builds on the one before. Start reading at `job.py`.

    job.py               Parses the user's `megatron` command into a `Job`.
    sandbox.py           Keeps that job away from its cluster, its output folder and its weights.
    planning/            `plan`: builds the model without weights, and estimates its memory.
    rehearsal/           `rehearse`: trains a shrunken model on CPU ranks.
    verification/        `verify`: trains the shrunken model on the job's own nodes and devices.

`doctor` checks the software of one machine.

    doctor.py            Runs the checks in order.
    import_check.py      The child process that imports the Megatron stack.
    ascend.py            Checks torch_npu, CANN and MindSpeed.
    linear_attention.py  Checks fla, which Qwen3.5 needs.

`data` prepares a job's datasets ahead of the job.

    data.py              Runs ms-swift's preparation, and describes the result.
    trial_encoding.py    Encodes the rows that the job would only encode while it trains.
    counting.py          Counts tokens, and validation rows that are also training rows.

All commands share these files.

    checks.py            `Check`, the result of one check, and the `NotChecked` error.
    processes.py         Runs functions in child processes, and turns their errors into short messages.
    changes.py           Declares what these commands replace and use in upstream.
"""
