"""Decide from the statuses of all ranks what caused a failure or a hang.

When one rank fails, the others soon fail too, because they lose their connections or torchrun ends them. Such a rank
is called a follower, and is never blamed while there is a better explanation. In order of preference, the cause is:

1. A signal to a launcher, unless some rank had a fault of its own.
2. The earliest rank that failed and is no follower.
3. A node that no longer answers.
4. A rank that is stuck while the others wait for it.

run/remedies.py finds its advice by the wording of the messages here. Keep the two files consistent.
"""

import re
import signal
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from swift_guard.log import spans
from swift_guard.run.phases import START_UP
from swift_guard.supervision import stacks
from swift_guard.supervision.inspector import DEAD, FINISHED, RAISED, RUNNING, SUSPENDED, RankStatus
from swift_guard.upstream import Json

# The kinds of alarm and of report. Failure reports store these words, so they must not change.
FAILURE = 'failure'  # a rank, a launcher or a node has failed
STALL = 'stall'  # an unusually long pause, which gets only a warning
HANG = 'hang'  # no progress for SWIFT_GUARD_HANG_TIMEOUT
OVERDUE = 'overdue'  # no checkpoint within SWIFT_GUARD_GRACE after SIGTERM

HUNG_EXIT_CODE = 124  # the same as timeout(1)
MAX_GROUPS_IN_REPORT = 64
MAX_GROUPS_IN_MESSAGE = 4

# One more state of a rank: the communication library ended it after it had waited too long for another rank.
_GAVE_UP = 'gave up'

# A rank whose innermost frame is in one of these files is waiting for other ranks. The last file is swift-guard's own.
_WAITING_FILE = re.compile(
    r'/(torch/distributed/distributed_c10d|pipeline_parallel/p2p_communication|cluster/barrier)\.py$'
)
# Errors that are no timeouts. A closed connection means that the peer has gone, not that it is late. And an error from
# swift-guard's barrier already names the rank that failed.
_NOT_A_TIMEOUT = re.compile(r'SwiftGuardError|[^\n]*(Connection (closed|reset)|remote process exited)')


class _Conclusion(NamedTuple):
    kind: str
    message: str
    exit_code: int
    cause: RankStatus | None  # None if no rank is to blame


class _GroupKey(NamedTuple):
    """What the ranks in one group of the report have in common. The field names are keys in the report."""

    doing: str
    when: str
    stack: str


def diagnose(kind: str, seconds: float, statuses: list[RankStatus], silent: list[int]) -> Json:
    """Return the content of a failure report.

    Args:
        kind: The kind of the alarm. The report gets another kind if the statuses show something else.
        seconds: For how long the job has made no progress. For OVERDUE, the length of the grace period.
        statuses: The status of each rank that has answered or finished.
        silent: The ranks that have not answered.
    """
    statuses = [replace(status, followed=is_follower(status, cut_off=bool(silent))) for status in statuses]
    failed = sorted((status for status in statuses if _has_failed(status)), key=_own_faults_first)
    ended_by_launcher = _find_rank_ended_by_launcher(failed)

    # If only followers have failed and every node answers, the real event may be a hang: NCCL or HCCL has timed out on
    # the waiting ranks, while the rank that they waited for is still running.
    if failed and failed[0].followed and ended_by_launcher is None and not silent:
        statuses_before_timeout = _reconstruct_hang(statuses)
        if statuses_before_timeout:
            kind = HANG
            statuses = statuses_before_timeout
            failed = []

    # A follower is not blamed while a node is silent, because that node is the more likely cause.
    has_culprit = bool(failed) and not (failed[0].followed and silent)
    # During start-up, a silent rank may merely not have started yet. That must not turn a warning into a failure.
    may_still_be_starting = kind == STALL and all(status.phase in START_UP for status in statuses)

    if ended_by_launcher is not None:
        conclusion = _blame_launcher(ended_by_launcher)
    elif has_culprit:
        conclusion = _blame_failed_rank(failed[0])
    elif silent and not may_still_be_starting:
        conclusion = _Conclusion(FAILURE, _describe_silent_ranks(silent), exit_code=1, cause=None)
    else:
        conclusion = _blame_stuck_rank(kind, seconds, statuses, silent)
    return _as_report(conclusion, statuses, silent)


def is_follower(status: RankStatus, *, cut_off: bool) -> bool:
    """Return whether the rank failed only because of another rank. `cut_off` says that some nodes are unreachable."""
    if status.followed:
        return True
    # NCCL raises no exception when a peer is missing. Its watchdog thread aborts the rank instead.
    if status.signal != 'SIGABRT':
        return False
    return cut_off or status.aborted_while_idle or bool(_awaited_operation(status))


# Classifying the ranks.


def _has_failed(status: RankStatus) -> bool:
    return status.state in (RAISED, DEAD)


def _has_own_fault(status: RankStatus) -> bool:
    """Return whether neither another rank nor a launcher explains why this failed rank has failed."""
    return not status.followed and not status.launcher_signal


def _own_faults_first(status: RankStatus) -> tuple[bool, float]:
    """Return a sort key that puts ranks with a fault of their own first, and earlier failures before later ones."""
    return not _has_own_fault(status), status.time


def _awaited_operation(status: RankStatus) -> str:
    """Return the name of the collective or barrier function in which the rank waits, or ''."""
    if status.state == SUSPENDED:  # a suspended rank holds the others up, wherever it was suspended
        return ''
    if status.collective:
        return status.collective
    if status.stack:
        file, _, function = status.stack[0]
        if _WAITING_FILE.search(file):
            return function
    return ''


def _is_waiting(status: RankStatus) -> bool:
    return status.state == _GAVE_UP or bool(_awaited_operation(status))


def _find_rank_ended_by_launcher(failed: list[RankStatus]) -> RankStatus | None:
    """Return a rank that its launcher has ended, unless another rank had a fault of its own."""
    if any(_has_own_fault(status) for status in failed):
        return None
    for status in failed:
        if status.launcher_signal:
            return status
    return None


def _reconstruct_hang(statuses: list[RankStatus]) -> list[RankStatus]:
    """Return the statuses as they were when some ranks timed out waiting for another, or [] if that did not happen.

    Call this only if every failed rank has failed because of another rank (see `is_follower`).
    """
    earlier_statuses = []
    for status in statuses:
        if status.signal == 'SIGTERM':  # torchrun ended this rank after the timeout
            earlier_statuses.append(replace(status, state=RUNNING))
        elif not _has_failed(status):
            earlier_statuses.append(status)
        elif _NOT_A_TIMEOUT.match(status.error):
            return []
        else:
            earlier_statuses.append(replace(status, state=_GAVE_UP))

    some_rank_is_late = any(
        status.state in (RUNNING, SUSPENDED) and not _is_waiting(status) for status in earlier_statuses
    )
    some_rank_gave_up = any(status.state == _GAVE_UP for status in earlier_statuses)
    if some_rank_is_late and some_rank_gave_up:
        return earlier_statuses
    return []


# The conclusions.


def _blame_launcher(status: RankStatus) -> _Conclusion:
    """Conclude that the launcher of this rank has ended the job."""
    event = f'got {status.launcher_signal}'
    if status.launcher_signal == 'SIGKILL':
        event = 'was killed'
    message = (
        f'The launcher on {status.node} {event} {_describe_moment(status)}, which ended the job. No rank had failed.'
    )
    return _Conclusion(FAILURE, message, status.exit_code, cause=None)


def _blame_failed_rank(status: RankStatus) -> _Conclusion:
    message = f'{_rank_name(status)} failed first, {_describe_moment(status)}: it {_describe_failure(status)}'
    return _Conclusion(FAILURE, message, status.exit_code, cause=status)


def _blame_stuck_rank(kind: str, seconds: float, statuses: list[RankStatus], silent: list[int]) -> _Conclusion:
    """Conclude that the most suspect rank holds the others up, and say what each group of ranks is doing."""
    ranks_by_activity: dict[str, list[RankStatus]] = defaultdict(list)
    for status in statuses:
        ranks_by_activity[_describe_activity(status)].append(status)
    groups = sorted(ranks_by_activity.values(), key=_most_suspect_first)
    cause = groups[0][0]

    if kind == OVERDUE:
        problem = f'No checkpoint within the grace period of {seconds:.0f} s'
        exit_code = 128 + signal.SIGTERM
    else:
        problem = f'No progress for {seconds:.0f} s'
        exit_code = HUNG_EXIT_CODE

    message = f'{problem}, {_describe_moment(cause)}: {_describe_groups(groups)}.'
    if silent:
        message += f' {_describe_silent_ranks(silent)}'
    return _Conclusion(kind, message, exit_code, cause)


def _most_suspect_first(group: list[RankStatus]) -> tuple[bool, bool, int, int]:
    """Return a sort key for a group of ranks that are doing the same thing.

    Finished ranks come last, and waiting ranks just before them. Otherwise, a smaller group is more suspect than a
    larger one, and a group at an earlier step is more suspect than one at a later step.
    """
    status = group[0]
    return status.state == FINISHED, _is_waiting(status), len(group), status.step


# The wording.


def _rank_name(status: RankStatus) -> str:
    return f'rank {status.rank} on {status.node}'


def _describe_moment(status: RankStatus) -> str:
    """Return a text such as `while training, at step 7`. `swift-guard report` reads this text back from a report."""
    if status.step:
        return f'while {status.phase}, at step {status.step}'
    return f'while {status.phase}'


def _describe_activity(status: RankStatus, *, plural: bool = False) -> str:
    """Return what the rank is doing, as the rest of a sentence that begins with the rank's name."""
    if status.launcher_signal:
        return f'ended after the launcher got {status.launcher_signal}'
    if _has_failed(status):
        return 'failed after another rank did' if status.followed else 'failed'
    if status.state == FINISHED:
        return 'finished'
    if status.state == _GAVE_UP:
        return 'gave up waiting'

    awaited_operation = _awaited_operation(status)
    if awaited_operation:
        verb = 'wait' if plural else 'waits'
        return f'{verb} in {awaited_operation}'

    verb = 'are' if plural else 'is'
    location = stacks.describe_location(status.stack)
    if status.state == SUSPENDED:
        return f'{verb} suspended (SIGSTOP or a debugger), last seen in {location}'
    return f'{verb} in {location}'


def _describe_failure(status: RankStatus) -> str:
    """Return how the rank failed, as the rest of a sentence that begins with the rank's name."""
    if status.state == RAISED:
        headline, _, _ = status.error.partition('\n')
        return f'raised {headline}'

    location = stacks.describe_location(status.stack)
    if not status.signal:
        return f'exited abruptly with code {status.exit_code}, last seen in {location}'

    death = f'was killed by {status.signal}'
    if status.killed_by:
        death += f' because {status.killed_by}'
    # These two signals leave no crash dump. The stack is the sampler's, and is a little older than the signal.
    if status.signal in ('SIGKILL', 'SIGTERM'):
        return f'{death}, last seen in {location}'
    return f'{death}, in {location}'


def _describe_groups(groups: list[list[RankStatus]]) -> str:
    """Return a text such as `rank 5 on node 0 (gpu-17) is in read() (data.py:9); the other 15 wait in all_reduce`."""
    clauses = []
    for index, group in enumerate(groups[:MAX_GROUPS_IN_MESSAGE]):
        if len(group) == 1:
            subject = _rank_name(group[0])
        elif len(groups) == 1:
            subject = f'all {len(group)} ranks'
        elif len(groups) == 2 and index == 1:
            subject = f'the other {len(group)}'
        else:
            subject = f'ranks {spans(status.rank for status in group)}'
        clauses.append(f'{subject} {_describe_activity(group[0], plural=len(group) > 1)}')
    return '; '.join(clauses)


def _describe_silent_ranks(silent: list[int]) -> str:
    if len(silent) == 1:
        return f'No answer from rank {spans(silent)}: its node is probably down or unreachable.'
    return f'No answer from ranks {spans(silent)}: their nodes are probably down or unreachable.'


# The report.


def _as_report(conclusion: _Conclusion, statuses: list[RankStatus], silent: list[int]) -> Json:
    """Return the conclusion and the other ranks' statuses in the format of a failure report."""
    cause = None
    if conclusion.cause is not None:
        cause = {**vars(conclusion.cause), 'stack': stacks.as_text(conclusion.cause.stack)}
    other_statuses = [status for status in statuses if status is not conclusion.cause]
    devices = [status.device for status in statuses if status.device]  # a finished rank's status names no device
    return {
        'kind': conclusion.kind,
        'verdict': conclusion.message,
        'exit_code': conclusion.exit_code,
        'cause': cause,
        'others': _group_for_report(other_statuses),
        'silent': spans(silent),
        'device': devices[0] if devices else '',
    }


def _group_for_report(statuses: list[RankStatus]) -> list[Json]:
    """Merge the ranks that are in the same situation. The smallest groups come first, as they are the most unusual."""
    ranks_by_key: dict[_GroupKey, list[int]] = defaultdict(list)
    for status in statuses:
        stack = status.error or stacks.as_text(status.stack)
        key = _GroupKey(_describe_activity(status), _describe_moment(status), stack)
        ranks_by_key[key].append(status.rank)

    keys = sorted(ranks_by_key, key=lambda key: len(ranks_by_key[key]))
    return [{'ranks': spans(ranks_by_key[key]), **key._asdict()} for key in keys[:MAX_GROUPS_IN_REPORT]]
