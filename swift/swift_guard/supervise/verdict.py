"""From every rank's account to one report: who failed or is stuck, and who only followed."""

import re
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from swift_guard.supervise import stacks
from swift_guard.supervise.board import START_UP
from swift_guard.supervise.witness import DEAD, FINISHED, RAISED, RUNNING, SUSPENDED, Account

FAILURE, STALL, HANG, OVERDUE = 'failure', 'stall', 'hang', 'overdue'
HUNG_EXIT_CODE = 124  # as timeout(1) gives
MAX_GROUPS, MAX_GROUPS_IN_A_VERDICT = 64, 4
_WAITS = re.compile(r'/(torch/distributed/distributed_c10d|pipeline_parallel/p2p_communication|cluster/meeting)\.py$')
_GAVE_UP = 'gave up'
# A peer that has hung up is not one that never came, and our own meetings name their culprit.
_NOT_A_TIMEOUT = re.compile(r'SwiftGuardError|[^\n]*(Connection (closed|reset)|remote process exited)')


def spans(ranks: Iterable[int]) -> str:
    """`0-3, 7`"""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ', '.join(str(first) if first == last else f'{first}-{last}' for first, last in runs)


def when(account: Account) -> str:
    return f'while {account.phase}' + (f', at step {account.step}' if account.step else '')


def _name(account: Account) -> str:
    return f'rank {account.rank} on {account.node}'


def _awaited(account: Account) -> str:
    """The collective or meeting that the rank waits in, if any."""
    if account.state == SUSPENDED:
        return ''
    in_the_stack = next((function for file, _, function in account.stack[:1] if _WAITS.search(file)), '')
    return account.collective or in_the_stack


def _waits(account: Account) -> bool:
    return account.state == _GAVE_UP or bool(_awaited(account))


def follows(account: Account, *, cut_off: bool) -> bool:
    """Whether the rank failed only for want of another. NCCL does not raise then: its watchdog aborts the rank."""
    aborted = account.signal == 'SIGABRT'
    return account.followed or (aborted and (cut_off or account.aborted_while_idle or bool(_awaited(account))))


def _as_a_hang(accounts: list[Account]) -> list[Account]:
    """If ranks gave up on one that never came, the accounts as they stood then. All that failed are followers."""
    then = []
    for account in accounts:
        if account.signal == 'SIGTERM':  # by torchrun, afterwards
            account = replace(account, state=RUNNING)
        elif account.state in (RAISED, DEAD):
            if _NOT_A_TIMEOUT.match(account.error):
                return []
            account = replace(account, state=_GAVE_UP)
        then.append(account)
    anyone_late = any(account.state in (RUNNING, SUSPENDED) and not _waits(account) for account in then)
    return then if anyone_late and any(account.state == _GAVE_UP for account in then) else []


def _doing(account: Account, several: bool = False) -> str:
    verb = 'are' if several else 'is'
    if account.state in (RAISED, DEAD):
        return 'failed after it' if account.followed else 'failed'
    if account.state == FINISHED:
        return 'finished'
    if account.state == _GAVE_UP:
        return 'gave up waiting'
    if account.state == SUSPENDED:
        return f'{verb} suspended (SIGSTOP or a debugger), last seen in {stacks.place(account.stack)}'
    if awaited := _awaited(account):
        return f'{"wait" if several else "waits"} in {awaited}'
    return f'{verb} in {stacks.place(account.stack)}'


def _how_it_failed(account: Account) -> str:
    if account.state == RAISED:
        return f'raised {account.error.partition(chr(10))[0]}'
    if not account.signal:
        return f'exited abruptly with code {account.exit_code}, last seen in {stacks.place(account.stack)}'
    reason = f' because {account.killed_by}' if account.killed_by else ''
    exact = account.signal not in ('SIGKILL', 'SIGTERM')
    return f'was killed by {account.signal}{reason}, {"in" if exact else "last seen in"} {stacks.place(account.stack)}'


def _stuck(accounts: list[Account]) -> tuple[Account, str]:
    """Those who wait for others come last, and the fewer that do a thing, the more suspect they are."""
    groups: dict[str, list[Account]] = defaultdict(list)
    for account in accounts:
        groups[_doing(account)].append(account)
    ordered = sorted(groups.values(), key=lambda g: (g[0].state == FINISHED, _waits(g[0]), len(g), g[0].step))
    clauses: list[str] = []
    for group in ordered[:MAX_GROUPS_IN_A_VERDICT]:
        if len(group) == 1:
            who = _name(group[0])
        elif len(ordered) <= 2 and group is ordered[-1]:
            who = f'the other {len(group)}' if clauses else f'all {len(group)} ranks'
        else:
            who = f'ranks {spans(account.rank for account in group)}'
        clauses.append(f'{who} {_doing(group[0], len(group) > 1)}')
    return ordered[0][0], '; '.join(clauses)


def _groups(accounts: list[Account]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for account in accounts:
        groups[_doing(account), when(account), account.error or stacks.as_text(account.stack)].append(account.rank)
    fewest_first = sorted(groups.items(), key=lambda group: len(group[1]))[:MAX_GROUPS]
    return [{'ranks': spans(ranks), 'doing': key[0], 'when': key[1], 'stack': key[2]} for key, ranks in fewest_first]


def judge(kind: str, seconds: float, accounts: list[Account], silent: list[int]) -> dict[str, Any]:
    """`seconds` is how long the job has stood still, or had to stop. `silent` ranks gave no account."""
    accounts = [replace(account, followed=follows(account, cut_off=bool(silent))) for account in accounts]
    failed = sorted((a for a in accounts if a.state in (RAISED, DEAD)), key=lambda a: (a.followed, a.time))
    if failed and failed[0].followed and not silent and (before_the_timeout := _as_a_hang(accounts)):
        kind, accounts, failed = HANG, before_the_timeout, []
    cause: Account | None
    gone = f'No answer from {"rank" if len(silent) == 1 else "ranks"} {spans(silent)}: their node is down or cut off.'
    if failed and not (failed[0].followed and silent):
        kind, cause = FAILURE, failed[0]
        verdict, exit_code = f'{_name(cause)} failed first, {when(cause)}: it {_how_it_failed(cause)}', cause.exit_code
    elif silent and (kind != STALL or any(account.phase not in START_UP for account in accounts)):
        kind, cause, verdict, exit_code = FAILURE, None, gone, 1
    else:
        cause, whereabouts = _stuck(accounts)
        lead, exit_code = f'No progress for {seconds:.0f} s', HUNG_EXIT_CODE
        if kind == OVERDUE:
            lead, exit_code = f'No checkpoint within the grace period of {seconds:.0f} s', 128 + signal.SIGTERM
        verdict = f'{lead}, {when(cause)}: {whereabouts}.' + (f' {gone}' if silent else '')
    return {
        'kind': kind,
        'verdict': verdict,
        'exit_code': exit_code,
        'cause': cause and {**vars(cause), 'stack': stacks.as_text(cause.stack)},
        'others': _groups([account for account in accounts if account is not cause]),
        'silent': spans(silent),
        'device': next((account.device for account in accounts if account.device), ''),
    }
