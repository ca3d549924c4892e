"""Write the output folder of a made-up run of any size, without training."""

import json
import math
import random

from swift_guard.run import timeline


def write(folder, steps, ranks, host='node'):
    """Write the logs of a run with steps of 2 s, and return the folder.

    The run has ten saves, a loss spike and a slow rank. It is killed three steps after one of the saves, and resumes.
    """
    rng, events, logs, clock = random.Random(0), [], [], [1.7e9]
    every, killed_after = steps // 10, steps // 2 + 3

    def note(event, seconds, **facts):
        clock[0] += seconds
        events.append({'format_version': 1, 'event': event, 'time': clock[0], 'seconds': seconds, **facts})

    for first, last, waited in ((0, killed_after, 0), (steps // 2, steps, 500)):
        note('start', waited + 20, launched=clock[0] + waited)
        note('data', 30)
        note('ready', 100, step=first, last_step=steps)
        for step in range(first + 1, last + 1):
            note('step', 2, step=step, data_wait=0.1)
            loss = (0.8 + 1.5 * math.exp(-8 * step / steps)) * rng.gauss(1, 0.02) * (3 if step == steps // 3 else 1)
            logs.append({'loss': loss, 'grad_norm': rng.gauss(1, 0.1), 'tokens_per_second': rng.gauss(5e5, 1e4)})
            logs[-1].update(
                supervised_share=0.5, padding_share=0.0, iteration=f'{step}/{steps}', elapsed_time='1h 2m 3s'
            )
            if step % every == 0:
                note('save', 40, step=step)
    note(
        'slow', 0, rank=1, ranks=[1], host=host, factor=1.3, cause='device', message=f'Rank 1 on {host}.', remedy='Go.'
    )
    note('end', 0, outcome='finished')
    folder.mkdir(parents=True)
    for name, lines in ((timeline.FILE_NAME, events), ('logging.jsonl', logs)):
        (folder / name).write_text(''.join(f'{json.dumps(line)}\n' for line in lines))
    columns = {'host': [f'{host}-{rank // 8}' for rank in range(ranks)], 'stage': [0] * ranks, 'tokens': [4096] * ranks}
    columns.update(work_seconds=[1.8 if rank == 1 else 1.4 for rank in range(ranks)], data_wait_seconds=[0.1] * ranks)
    (folder / timeline.RANKS_FILE_NAME).write_text(json.dumps({'format_version': 1, **columns}))
    return folder
