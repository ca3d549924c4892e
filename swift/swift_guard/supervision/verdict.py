"""From every rank's status to one report: who failed or is stuck, and who only followed."""

import re
import signal
from collections import defaultdict
from dataclasses import replace

from swift_guard.log import spans
from swift_guard.run.phases import START_UP
from swift_guard.supervision import stacks
from swift_guard.supervision.inspector import DEAD, FINISHED, RAISED, RUNNING, SUSPENDED, RankStatus
from swift_guard.upstream import Json

FAILURE, STALL, HANG, OVERDUE = 'failure', 'stall', 'hang', 'overdue'
HUNG_EXIT_CODE = 124  # as timeout(1) gives
MAX_GROUPS, MAX_GROUPS_IN_A_VERDICT = 64, 4
_WAITS = re.compile(r'/(torch/distributed/distributed_c10d|pipeline_parallel/p2p_communication|cluster/barrier)\.py$')
_GAVE_UP = 'gave up'
# A peer that has hung up is not one that never came, and our own meetings name their culprit.
_NOT_A_TIMEOUT = re.compile(r'SwiftGuardError|[^\n]*(Connection (closed|reset)|remote process exited)')


def when(status: RankStatus) -> str:
    return f'while {status.phase}' + (f', at step {status.step}' if status.step else '')


def _name(status: RankStatus) -> str:
    return f'rank {status.rank} on {status.node}'


def _awaited(status: RankStatus) -> str:
    """The collective or meeting that the rank waits in, if any."""
    if status.state == SUSPENDED:
        return ''
    in_the_stack = next((function for file, _, function in status.stack[:1] if _WAITS.search(file)), '')
    return status.collective or in_the_stack


def _waits(status: RankStatus) -> bool:
    return status.state == _GAVE_UP or bool(_awaited(status))


def follows(status: RankStatus, *, cut_off: bool) -> bool:
    """Whether the rank failed only for want of another. NCCL does not raise then: its watchdog aborts the rank."""
    aborted = status.signal == 'SIGABRT'
    return status.followed or (aborted and (cut_off or status.aborted_while_idle or bool(_awaited(status))))


def _as_a_hang(statuses: list[RankStatus]) -> list[RankStatus]:
    """If ranks gave up on one that never came, the statuses as they stood then. All that failed are followers."""
    then = []
    for status in statuses:
        if status.signal == 'SIGTERM':  # by torchrun, afterwards
            status = replace(status, state=RUNNING)
        elif status.state in (RAISED, DEAD):
            if _NOT_A_TIMEOUT.match(status.error):
                return []
            status = replace(status, state=_GAVE_UP)
        then.append(status)
    anyone_late = any(status.state in (RUNNING, SUSPENDED) and not _waits(status) for status in then)
    return then if anyone_late and any(status.state == _GAVE_UP for status in then) else []


def _doing(status: RankStatus, several: bool = False) -> str:
    verb = 'are' if several else 'is'
    if status.launcher_signal:
        return f'ended after the launcher got {status.launcher_signal}'
    if status.state in (RAISED, DEAD):
        return 'failed after it' if status.followed else 'failed'
    if status.state == FINISHED:
        return 'finished'
    if status.state == _GAVE_UP:
        return 'gave up waiting'
    if status.state == SUSPENDED:
        return f'{verb} suspended (SIGSTOP or a debugger), last seen in {stacks.place(status.stack)}'
    if awaited := _awaited(status):
        return f'{"wait" if several else "waits"} in {awaited}'
    return f'{verb} in {stacks.place(status.stack)}'


def _how_it_failed(status: RankStatus) -> str:
    if status.state == RAISED:
        return f'raised {status.error.partition(chr(10))[0]}'
    if not status.signal:
        return f'exited abruptly with code {status.exit_code}, last seen in {stacks.place(status.stack)}'
    reason = f' because {status.killed_by}' if status.killed_by else ''
    exact = status.signal not in ('SIGKILL', 'SIGTERM')
    return f'was killed by {status.signal}{reason}, {"in" if exact else "last seen in"} {stacks.place(status.stack)}'


def _stuck(statuses: list[RankStatus]) -> tuple[RankStatus, str]:
    """Those who wait for others come last, and the fewer that do a thing, the more suspect they are."""
    groups: dict[str, list[RankStatus]] = defaultdict(list)
    for status in statuses:
        groups[_doing(status)].append(status)
    ordered = sorted(groups.values(), key=lambda g: (g[0].state == FINISHED, _waits(g[0]), len(g), g[0].step))
    clauses: list[str] = []
    for group in ordered[:MAX_GROUPS_IN_A_VERDICT]:
        if len(group) == 1:
            who = _name(group[0])
        elif len(ordered) <= 2 and group is ordered[-1]:
            who = f'the other {len(group)}' if clauses else f'all {len(group)} ranks'
        else:
            who = f'ranks {spans(status.rank for status in group)}'
        clauses.append(f'{who} {_doing(group[0], len(group) > 1)}')
    return ordered[0][0], '; '.join(clauses)


def _groups(statuses: list[RankStatus]) -> list[Json]:
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for status in statuses:
        groups[_doing(status), when(status), status.error or stacks.as_text(status.stack)].append(status.rank)
    fewest_first = sorted(groups.items(), key=lambda group: len(group[1]))[:MAX_GROUPS]
    return [{'ranks': spans(ranks), 'doing': key[0], 'when': key[1], 'stack': key[2]} for key, ranks in fewest_first]


def _own_faults_first(status: RankStatus) -> tuple[bool, float]:
    return status.followed or bool(status.launcher_signal), status.time


def _ended_by_a_launcher(failed: list[RankStatus]) -> RankStatus | None:
    """Return a rank that its launcher has ended, unless another rank had a fault of its own."""
    if any(not status.followed and not status.launcher_signal for status in failed):
        return None
    return next((status for status in failed if status.launcher_signal), None)


def _what_the_launcher_got(status: RankStatus) -> str:
    event = 'was killed' if status.launcher_signal == 'SIGKILL' else f'got {status.launcher_signal}'
    return f'The launcher on {status.node} {event} {when(status)}, which ended the job. No rank had failed.'


def judge(kind: str, seconds: float, statuses: list[RankStatus], silent: list[int]) -> Json:
    """`seconds` is how long the job has stood still, or had to stop. `silent` ranks gave no status."""
    statuses = [replace(status, followed=follows(status, cut_off=bool(silent))) for status in statuses]
    failed = sorted((a for a in statuses if a.state in (RAISED, DEAD)), key=_own_faults_first)
    ended = _ended_by_a_launcher(failed)
    all_followed = failed and failed[0].followed and not ended
    if all_followed and not silent and (before_the_timeout := _as_a_hang(statuses)):
        kind, statuses, failed = HANG, before_the_timeout, []
    cause: RankStatus | None
    gone = f'No answer from {"rank" if len(silent) == 1 else "ranks"} {spans(silent)}: their node is down or cut off.'
    if ended:
        kind, cause = FAILURE, None
        verdict, exit_code = _what_the_launcher_got(ended), ended.exit_code
    elif failed and not (failed[0].followed and silent):
        kind, cause = FAILURE, failed[0]
        verdict, exit_code = f'{_name(cause)} failed first, {when(cause)}: it {_how_it_failed(cause)}', cause.exit_code
    elif silent and (kind != STALL or any(status.phase not in START_UP for status in statuses)):
        kind, cause, verdict, exit_code = FAILURE, None, gone, 1
    else:
        cause, whereabouts = _stuck(statuses)
        lead, exit_code = f'No progress for {seconds:.0f} s', HUNG_EXIT_CODE
        if kind == OVERDUE:
            lead, exit_code = f'No checkpoint within the grace period of {seconds:.0f} s', 128 + signal.SIGTERM
        verdict = f'{lead}, {when(cause)}: {whereabouts}.' + (f' {gone}' if silent else '')
    return {
        'kind': kind,
        'verdict': verdict,
        'exit_code': exit_code,
        'cause': cause and {**vars(cause), 'stack': stacks.as_text(cause.stack)},
        'others': _groups([status for status in statuses if status is not cause]),
        'silent': spans(silent),
        'device': next((status.device for status in statuses if status.device), ''),
    }
