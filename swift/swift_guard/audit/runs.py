"""Find the runs under a path, and read a run's folder.

A run is a folder with an args.json. Its checkpoints belong to it. A checkpoint that has been copied elsewhere, or an
export, has an args.json too, and counts as a run of its own.
"""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.findings import Audit
from swift_guard.audit.releases import RECORDED, Releases
from swift_guard.audit.saved import Outputs, is_checkpoint_name
from swift_guard.errors import SwiftGuardError
from swift_guard.files import MAX_JSON_BYTES, read_json
from swift_guard.patching.versions import MS_SWIFT, release
from swift_guard.patching.wrong_results import Remedy
from swift_guard.run import completion, record, step_log
from swift_guard.upstream import Json

FLAGS_FILE = 'args.json'
MAX_DEPTH = 16  # folders below a path
MAX_RESUMES = 100  # how many resumes are followed back from one run

_MAX_SIZE = 1 << 24  # ranks. A larger value is damaged
_SIZE_FLAGS = (
    'tensor_model_parallel_size',
    'pipeline_model_parallel_size',
    'context_parallel_size',
    'expert_model_parallel_size',
    'expert_tensor_parallel_size',
    'data_parallel_size',
    'world_size',
    'global_world_size',
)
# Each key of swift_guard.json that an audit reads, and its type.
_RECORD_TYPES = {'patches': list, 'versions': dict, 'settings': dict}


class NotAudited(Exception):
    """A folder is damaged, or is not a run of ms-swift's Megatron trainers. The message is one line."""


class Found(NamedTuple):
    folder: Path
    problem: str | None = None  # why the folder cannot be audited


def find(paths: Iterable[Path]) -> Iterator[Found]:
    """Yield each run under the paths once, and each folder that cannot be searched."""
    visited: set[str] = set()
    for path in paths:
        if path.name == FLAGS_FILE:
            path = path.parent
        was_visited = os.path.realpath(path) in visited
        found = list(_search(path, visited, depth=0))
        if not found and not was_visited:
            found = [Found(path, f'No run was found here: no folder has an {FLAGS_FILE}.')]
        yield from found


def _search(folder: Path, visited: set[str], depth: int) -> Iterator[Found]:
    """Yield the runs in a folder and below it. Links are followed, and `visited` ends their circles."""
    real_path = os.path.realpath(folder)
    if real_path in visited or (depth and _is_checkpoint_of_a_run(Path(real_path))):
        return
    visited.add(real_path)
    if depth > MAX_DEPTH:
        yield Found(folder, f'This folder is more than {MAX_DEPTH} levels deep. Name it as a path to search it.')
        return
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if _may_matter(entry))
    except OSError as error:
        yield Found(folder, f'This path cannot be searched: {error.strerror}.')
        return

    if FLAGS_FILE in names:
        yield Found(folder)
    elif step_log.FILE_NAME in names and not any(map(is_checkpoint_name, names)):
        yield Found(folder, f'This folder has a log but no {FLAGS_FILE}. Audit the folder of the first node.')
    for name in names:
        if name not in (FLAGS_FILE, step_log.FILE_NAME):
            yield from _search(folder / name, visited, depth + 1)


def _may_matter(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry is one of the two files that mark a run, or a folder to search."""
    if entry.name in (FLAGS_FILE, step_log.FILE_NAME):
        return True
    if entry.is_symlink():
        return os.path.isdir(entry.path)  # unlike `entry.is_dir`, this does not raise for a link that is a circle
    return entry.is_dir()


def _is_checkpoint_of_a_run(folder: Path) -> bool:
    return is_checkpoint_name(folder.name) and os.path.exists(folder.with_name(FLAGS_FILE))


def read(folder: Path, named_releases: Mapping[str, str]) -> JobFacts:
    """Return the facts of the run in this folder. Raise `NotAudited` if there are none."""
    try:
        flags = _read_flags(folder)
        run_record = _read_record(folder, flags)
    except OSError as error:
        raise NotAudited(f'{error.filename} cannot be read: {error.strerror}.') from None
    except SwiftGuardError as error:  # a completion marker of a newer release
        raise NotAudited(str(error)) from None

    outputs = Outputs(folder)
    releases = Releases(_recorded_releases(flags, run_record, outputs), named_releases)
    ms_swift = releases.of(MS_SWIFT.distribution)
    if ms_swift.source == RECORDED and ms_swift.version and release(ms_swift.version) < release(MS_SWIFT.first):
        raise NotAudited(f'This is a run of ms-swift {ms_swift.version:.40}. Only faults from 4.0 on are known.')
    return JobFacts(flags, releases, outputs, run_record, is_later_export=bool(run_record) and _is_export(folder))


def _is_export(folder: Path) -> bool:
    """Return whether a folder is neither a run nor one of its checkpoints. Only these have one of the three files."""
    own_files = (record.FILE_NAME, completion.FILE_NAME, completion.TRACKER)
    return not any(os.path.exists(folder / name) for name in own_files)


def _read_flags(folder: Path) -> Json:
    flags = read_json(folder / FLAGS_FILE)
    if not flags:
        raise NotAudited(f'{FLAGS_FILE} is empty, damaged or larger than {MAX_JSON_BYTES >> 20} MiB.')
    if 'tensor_model_parallel_size' not in flags or 'model_type' not in flags:
        raise NotAudited(f"This {FLAGS_FILE} is not from ms-swift's `megatron` commands.")
    for name in _SIZE_FLAGS:
        size = flags.get(name)
        if size is not None and not (type(size) is int and 0 < size < _MAX_SIZE):
            raise NotAudited(f'{FLAGS_FILE} is damaged: {name} is {size!r:.40}.')
    return flags


def _read_record(folder: Path, flags: Json) -> Json:
    """Return the record of the launch that wrote this folder. It is empty if that launch had no swift-guard."""
    path = folder / record.FILE_NAME
    content = read_json(path)
    if content is None:
        return _record_of_a_save(folder, flags)
    return _validated(content, path)


def _record_of_a_save(folder: Path, flags: Json) -> Json:
    """Return the record for a checkpoint or an export, from its completion marker or from its run's folder."""
    folder = folder.resolve()
    checkpoint = folder.parent / folder.name.removesuffix('-merged')  # a merged copy has no marker of its own
    marker = completion.marker(checkpoint) or {}
    if isinstance(marker.get(record.MARKER_KEY), dict):
        return _validated(marker[record.MARKER_KEY], checkpoint / completion.FILE_NAME)

    if marker and os.path.isfile(folder.parent / record.FILE_NAME):  # the markers of earlier releases hold no record
        return _read_record(folder.parent, flags)

    run_folders = [folder.parent]
    if isinstance(flags.get('output_dir'), str) and not is_checkpoint_name(folder.name):
        run_folders.append(Path(flags['output_dir']))  # an export has the args.json of the run that it came from
    for run_folder in run_folders:
        path = run_folder / record.FILE_NAME
        # Another launch in the same folder replaces both files, so the record counts only beside the same flags.
        if os.path.isfile(path) and read_json(run_folder / FLAGS_FILE) == flags:
            return _validated(read_json(path) or {}, path)
    return {}


def _validated(content: Json, path: Path) -> Json:
    """Return a run record, or raise. Without its list of patches, a patched run would look like an unpatched one."""
    version = content.get('format_version')
    if isinstance(version, int) and version > record.FORMAT_VERSION:
        raise NotAudited(f'{path.name} was written by a newer swift-guard. Upgrade swift-guard to audit this run.')
    has_right_types = all(isinstance(content.get(key, kind()), kind) for key, kind in _RECORD_TYPES.items())
    if 'patches' not in content or not has_right_types:
        raise NotAudited(f'{path.name} is damaged, so it is unknown which patches were on.')
    return content


def _recorded_releases(flags: Json, run_record: Json, outputs: Outputs) -> dict[str, str | None]:
    """Return the releases that the folder states. Unpatched ms-swift records only its own, transformers' and PEFT's."""
    stated = {MS_SWIFT.distribution: flags.get('swift_version')}
    if not run_record:
        try:
            if outputs.model:
                stated['transformers'] = outputs.model.config.get('transformers_version')
            if outputs.adapter:
                stated['peft'] = outputs.adapter.adapter_config.get('peft_version')
        except OSError:
            pass  # the declarations that need these files report the error
    releases: dict[str, str | None] = {name: version for name, version in stated.items() if _is_version(version)}
    for name, version in run_record.get('versions', {}).items():
        if version is None or _is_version(version):
            releases[name] = version
    return releases


def _is_version(value: object) -> bool:
    return isinstance(value, str) and value[:1].isdigit() and len(value) < 100


def examine(job: JobFacts) -> Audit:
    """Audit a past run. A resumed run also has the faults in training of the launches before it."""
    audit = findings.examine(job)
    reported = {(fault.patch, fault.name) for fault in audit.faults}
    for earlier in _earlier_launches(job):
        earlier_audit = findings.examine(earlier)
        for fault in earlier_audit.faults:
            if fault.result.remedy != Remedy.TRAIN_AGAIN or (fault.patch, fault.name) in reported:
                continue
            reported.add((fault.patch, fault.name))
            evidence = f'The run continues {earlier.outputs.folder}, which has this fault. {fault.evidence}'
            audit.findings.append(dataclasses.replace(fault, evidence=evidence))
            for library, assumption in earlier_audit.assumptions.items():
                if fault.patch in assumption.patches:
                    audit.assumptions.setdefault(library, assumption).patches.add(fault.patch)
    audit.findings.sort(key=findings.worst_first)
    return audit


def _earlier_launches(job: JobFacts) -> Iterator[JobFacts]:
    """Yield the facts of the checkpoint that the job resumed, then of the one which that launch resumed, and so on."""
    visited: set[Path] = set()
    while job.resumed_from and job.resumed_from.path not in visited and len(visited) < MAX_RESUMES:
        visited.add(job.resumed_from.path)
        try:
            job = read(job.resumed_from.path, job.releases.named_by_user)
        except (NotAudited, ValueError):  # the checkpoint has been deleted, or its path is not valid
            return
        yield job
