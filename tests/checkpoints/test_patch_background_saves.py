"""With --async_save true, safetensors are written while training goes on, and nothing that was complete is lost."""

import errno
import hashlib
import json
import os
import shutil
import threading
import time
import zlib
from functools import partial
from pathlib import Path

import pytest

from swift_guard.checkpoints import background_save, checksums, save_memory
from swift_guard.checkpoints.background_save import BackgroundSave
from swift_guard.common import host_memory
from swift_guard.run import completion, report
from swift_guard.speed import host_buffers
from tests.harness import faults, long, tiny_models
from tests.harness.probes import count_as_upstream
from tests.harness.ranks import in_process
from tests.harness.tensors import weight_file_hashes
from tests.harness.training import ON_GPU, RESUMABLE, as_unpatched, logged_steps, train, without
from tests.harness.waiting import wait_until
from tests.speed.test_patch_expert_join import LARGE_EXPERTS
from tests.supervision.test_patch_preemption import terminate_with_workers

OFF = without('background-saves')
ASYNC = {'async_save': True, 'save_steps': 2, 'lr': 1e-2}
SMALL_SHARDS = {'max_shard_size': '50KB'}
LORA = {'tuner_type': 'lora', 'merge_lora': True}
TP = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}
PP = {'pipeline_model_parallel_size': 2}
EP = {'expert_model_parallel_size': 2}
RESUME = {'SWIFT_GUARD_RESUME': 'auto'}


def complete_steps(output_dir):
    folders = [path for path in output_dir.glob('checkpoint-*') if completion.step_of(path)]
    return sorted(completion.step_of(path) for path in folders if completion.why_not_resumable(path) is None)


def hashes(output_dir, pattern='checkpoint-*'):
    """Return the hash of each safetensors file, index and model config in the checkpoints."""
    files = [*output_dir.glob(f'{pattern}/*.safetensors*'), *output_dir.glob(f'{pattern}/config.json')]
    return {str(file.relative_to(output_dir)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def hold_back_the_writer():
    """Let no background thread touch a tensor until the next step has changed the weights.

    The result is what the run's folder shows after each step: the complete checkpoints and the link's target.
    """
    from mcore_bridge.utils import StreamingSafetensorSaver
    from swift.megatron.trainers.base import BaseMegatronTrainer

    add_tensor = StreamingSafetensorSaver.add_tensor
    train_step = BaseMegatronTrainer.train_step
    trainers = []
    seen = {}

    def add_later(saver, name, tensor):
        step = completion.step_of(Path(saver.save_dir.removesuffix('-merged')))
        if threading.current_thread() is not threading.main_thread() and step < trainers[0].args.train_iters:
            wait_until(lambda: step + 1 in seen, 60)
        add_tensor(saver, name, tensor)

    def step_and_look(trainer, batches):
        trainers.append(trainer)
        result = train_step(trainer, batches)
        output_dir = Path(trainer.args.output_dir)
        link = output_dir / 'last-checkpoint'
        seen[trainer.state.iteration + 1] = (complete_steps(output_dir), link.exists() and link.resolve().name)
        return result

    count_as_upstream(__file__)
    StreamingSafetensorSaver.add_tensor = add_later
    BaseMegatronTrainer.train_step = step_and_look
    return lambda: seen


def test_training_goes_on_while_the_same_files_are_written(sft, tmp_path):
    flags = {**sft, **ASYNC, **SMALL_SHARDS, 'train_iters': 7}
    unpatched = train(flags, tmp_path / 'unpatched', hold_back_the_writer, env=OFF)
    assert unpatched.job.succeeded().results[0][3] == ([2], 'checkpoint-2')

    patched = train({**flags, 'save_total_limit': 2}, tmp_path / 'patched', hold_back_the_writer)
    seen = patched.job.succeeded().results[0]
    assert seen[3] == ([], False)
    assert seen[7] == ([2, 4], 'checkpoint-4')  # The unfinished checkpoint-6 has displaced nothing.
    assert patched.losses == unpatched.losses
    assert hashes(patched.output_dir) == hashes(unpatched.output_dir, 'checkpoint-[67]')
    assert len(list(patched.checkpoint(6).glob('*.safetensors'))) > 1
    assert complete_steps(patched.output_dir) == [6, 7]
    assert (patched.output_dir / 'last-checkpoint').resolve().name == 'checkpoint-7'
    assert checksums.KEY in completion.marker(patched.checkpoint(7))
    assert 'have the names and shapes that transformers expects' in patched.job.output


@pytest.mark.long
def test_unpatched_ms_swift_refuses_a_limit(sft, tmp_path):
    run = train({**sft, **ASYNC, 'save_total_limit': 2}, tmp_path, env=OFF)
    assert 'async_save is not supported with save_total_limit' in run.job.errors[0]


@pytest.mark.parametrize(
    'family, changes, ranks, env',
    [
        pytest.param('qwen3_moe', LORA, 1, {}, id='moe-lora'),
        long('qwen3', {**TP, **RESUMABLE}, 2, {}, id='dense-tp-with-optimizer'),
        long('qwen3', PP, 2, {}, id='dense-pp'),
        long('qwen3_moe', {**TP, **EP}, 2, {}, id='moe-tp-ep'),
        long('qwen3_moe', {**PP, **EP}, 4, {}, id='moe-pp-ep'),
        long('qwen3', {**LORA, **TP}, 2, {}, id='lora-tp'),
        long('qwen3', {**LORA, **PP, **RESUMABLE}, 2, {}, id='lora-pp-with-optimizer'),
        long('qwen3_moe', {**LORA, **EP}, 2, {}, id='lora-ep'),
        long('qwen3', LORA, 1, without('lora-merge'), id='lora-merged-in-place'),
        long('qwen3', {'optimizer_cpu_offload': True}, 1, {}, id='offloaded'),
        pytest.param('qwen3_moe', RESUMABLE, 1, ON_GPU, id='moe-on-gpu', marks=pytest.mark.accelerator),
        pytest.param('qwen3', LORA, 1, ON_GPU, id='lora-on-gpu', marks=pytest.mark.accelerator),
    ],
)
def test_the_files_equal_those_of_a_foreground_save(sft, tiny, tmp_path, family, changes, ranks, env):
    flags = {**sft, **tiny(family), **ASYNC, **changes, 'train_iters': 3}
    run = train(flags, tmp_path / 'background', hold_back_the_writer, also_save_in_foreground, ranks=ranks, env=env)
    assert run.job.succeeded().results[0][3] == ([], False)
    assert complete_steps(run.output_dir) == [2, 3]

    saved = hashes(run.output_dir)
    assert saved == hashes(run.output_dir / 'foreground')
    for name in saved:
        if name.startswith('checkpoint-2') and name.endswith('.safetensors'):
            assert saved[name] != saved[name.replace('-2', '-3', 1)]  # The step in between has changed the weights.
    if 'tuner_type' in changes:
        assert 'checkpoint-2-merged/model.safetensors' in saved
        for config in run.output_dir.glob('checkpoint-2/adapter_config.json'):
            expected = run.output_dir / 'foreground/checkpoint-2/adapter_config.json'
            assert json.loads(config.read_text()) == json.loads(expected.read_text())
    assert 'A trial failed' not in run.job.output
    assert 'not compared with transformers' not in run.job.output


def also_save_in_foreground():
    """Before each save, save the same weights in the folder `foreground`, with --async_save false.

    Two jobs could not be compared on a GPU, whose sums differ from run to run.
    """
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from swift_guard.patching import swapped

    save = BaseMegatronTrainer.save_checkpoint

    def save_twice(trainer):
        folder = Path(trainer.args.output_dir, 'foreground')
        folder.mkdir(exist_ok=True)
        shutil.copy(folder.parent / 'args.json', folder)
        # A merge in place rounds the weights, so they are put back for the second save.
        weights = [parameter for model in trainer.unwrapped_models for parameter in model.parameters()]
        values = [weight.detach().clone() for weight in weights]
        with swapped(trainer.args, async_save=False, no_save_optim=True, output_dir=str(folder)):
            save(trainer)
        for weight, value in zip(weights, values, strict=True):
            weight.data.copy_(value)
        vars(trainer.bridge).pop('_swift_guard_run_state', None)  # so that the second save's names are compared too
        save(trainer)

    BaseMegatronTrainer.save_checkpoint = save_twice


def draw_new_weights_in_each_step():
    """Give the trained weights values that depend only on their names and on the step.

    swift-guard corrects some gradients, so a patched and an unpatched job would otherwise have different weights.
    """
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer

    train_step = BaseMegatronTrainer.train_step

    def step_and_draw(trainer, batches):
        result = train_step(trainer, batches)
        for name, weight in trainer.unwrapped_models[0].named_parameters():
            if weight.requires_grad:
                seed = zlib.crc32(f'{name} {trainer.state.iteration}'.encode())
                weight.data.normal_(std=0.02, generator=torch.Generator().manual_seed(seed))
        return result

    BaseMegatronTrainer.train_step = step_and_draw


@pytest.mark.long
@pytest.mark.parametrize(
    'family, changes',
    [
        pytest.param('qwen3', {**TP, **PP}, id='dense-tp-pp'),
        pytest.param('qwen3_moe', {**TP, **PP, **EP}, id='moe-tp-pp-ep'),
        pytest.param('qwen3_5_moe', {**TP, **PP, **EP}, id='fused-experts-tp-pp-ep'),
        pytest.param('qwen3', {**LORA, **TP, **PP}, id='lora-tp-pp'),
        pytest.param('qwen3_moe', {**LORA, **PP, **EP}, id='moe-lora-pp-ep'),
    ],
)
def test_the_files_equal_those_of_unpatched_ms_swift(sft, vision_sft, tiny, tmp_path, family, changes):
    job = vision_sft if family == 'qwen3_5_moe' else {**sft, **tiny(family)}
    flags = {**job, **changes, 'save_steps': 2, 'train_iters': 3}
    unpatched = train(flags, tmp_path / 'unpatched', draw_new_weights_in_each_step, ranks=4, env=as_unpatched())
    unpatched.job.succeeded()
    setups = (draw_new_weights_in_each_step, hold_back_the_writer)
    patched = train({**flags, 'async_save': True}, tmp_path / 'patched', *setups, ranks=4)
    assert patched.job.succeeded().results[0][3] == ([], False)

    saved = weight_file_hashes(patched.output_dir, 2)
    assert len(saved) == (2 if 'tuner_type' in changes else 1)
    assert saved == weight_file_hashes(unpatched.output_dir, 2)
    assert set(saved.values()).isdisjoint(weight_file_hashes(patched.output_dir, 3).values())


def count_reused_buffers():
    """The result is how many tensors of the job's saves were put in a buffer that an earlier tensor had used."""
    in_place_of = host_buffers.in_place_of
    addresses = []

    def note_address(empty):
        tensor = in_place_of(empty)
        if tensor is not empty:
            addresses.append(tensor.data_ptr())
        return tensor

    host_buffers.in_place_of = note_address
    return lambda: len(addresses) - len(set(addresses))


@pytest.mark.long
def test_a_save_into_the_buffers_of_an_earlier_save_has_the_new_weights(vision_sft, data, tmp_path):
    model = tmp_path / 'model'
    in_process(tiny_models.build, 'qwen3_5_moe', model, 0, LARGE_EXPERTS)  # Smaller tensors get no buffer.
    flags = {**vision_sft, **EP, 'model': model, 'dataset': data['chat'], 'save_steps': 2, 'train_iters': 5}
    unpatched = train(flags, tmp_path / 'unpatched', draw_new_weights_in_each_step, ranks=2, env=as_unpatched())
    unpatched.job.succeeded()
    assert len(set(hashes(unpatched.output_dir).values())) == 4  # three different weight files, and the config

    setups = (count_reused_buffers, draw_new_weights_in_each_step, hold_back_the_writer)
    patched = train({**flags, 'async_save': True}, tmp_path / 'patched', *setups, ranks=2)
    assert patched.job.succeeded().results[0] > 0
    for step in (2, 4, 5):
        assert weight_file_hashes(patched.output_dir, step) == weight_file_hashes(unpatched.output_dir, step)


def take_no_snapshots():
    from swift_guard.checkpoints.snapshots import Snapshots

    Snapshots.take = lambda snapshots, tensor: tensor.detach()


@pytest.mark.long
def test_without_snapshots_the_files_would_differ(sft, tmp_path):
    flags = {**sft, **ASYNC, 'train_iters': 3}
    run = train(flags, tmp_path, hold_back_the_writer, also_save_in_foreground, take_no_snapshots)
    run.job.succeeded()
    assert hashes(tmp_path, 'checkpoint-2') != hashes(tmp_path / 'foreground', 'checkpoint-2')


def move_each_checkpoint():
    """Add a callback that moves the weights away as soon as they are saved, as an upload would."""
    from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map

    class Mover(MegatronCallback):
        def on_save(self, output_dir):
            Path(output_dir, 'model.safetensors').rename(f'{output_dir}.uploaded')

    megatron_callbacks_map['mover'] = Mover


@pytest.mark.long
def test_a_plugin_that_reads_the_checkpoint_gets_a_foreground_save(sft, tmp_path):
    run = train({**sft, **ASYNC, 'callbacks': 'mover'}, tmp_path, move_each_checkpoint)
    assert run.job.succeeded().output.count('saved in the foreground despite --async_save true') == 1
    assert len(list(tmp_path.glob('*.uploaded'))) == 3


@pytest.mark.long
def test_the_limit_holds_with_a_plugin_and_an_async_optimizer_save(sft, tmp_path):
    flags = {**sft, **ASYNC, **RESUMABLE, 'callbacks': 'mover', 'save_total_limit': 2}
    train(flags, tmp_path, move_each_checkpoint).job.succeeded()
    assert complete_steps(tmp_path) == [4, 5]


# Faults in the middle of a background save


def fill_the_disk():
    """Raise what a full disk raises. The soak test fills a real one."""
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def terminate_and_write_slowly():
    terminate_with_workers()
    time.sleep(2)


def slow_steps():
    """Make the steps slow enough for the watchdogs to agree on a stop before the job is over."""
    for step in (5, 6, 7):
        faults.in_step(step, partial(time.sleep, 0.5))()


@pytest.fixture(scope='module')
def interruptible(sft):
    return {**sft, **ASYNC, **RESUMABLE, 'train_iters': 9, 'save_steps': 3, 'save_total_limit': 2}


@pytest.fixture(scope='module')
def uninterrupted(interruptible, tmp_path_factory):
    return train({**interruptible, 'async_save': False}, tmp_path_factory.mktemp('uninterrupted'), nodes=2)


@pytest.mark.long
@pytest.mark.parametrize('action', [faults.be_killed, fill_the_disk, terminate_and_write_slowly])
def test_a_fault_loses_no_complete_checkpoint_and_the_resume_is_exact(interruptible, uninterrupted, tmp_path, action):
    fault = faults.in_background_save(6, action, later_steps=0)
    first = train(interruptible, tmp_path, fault, slow_steps, nodes=2, env=RESUME)
    if action is terminate_and_write_slowly:
        for error in first.job.errors:
            assert error.endswith('SystemExit: 143\n')
        assert 6 in complete_steps(tmp_path)
        assert len(complete_steps(tmp_path)) == 2
    else:
        assert all(first.job.exit_codes)
        assert complete_steps(tmp_path) == [3]
        assert (tmp_path / 'last-checkpoint').resolve().name == 'checkpoint-3'
    newest = complete_steps(tmp_path)[-1]

    resumed = train(interruptible, tmp_path, nodes=2, env=RESUME)
    assert f'checkpoint-{newest}.' in resumed.job.succeeded().output
    assert resumed.losses[-1] == uninterrupted.losses[-1]
    assert hashes(tmp_path, 'checkpoint-9') == hashes(uninterrupted.output_dir, 'checkpoint-9')


@pytest.mark.long
def test_a_failed_write_stops_all_nodes_at_the_next_step(sft, tmp_path):
    flags = {**sft, **ASYNC, 'train_iters': 50, 'save_steps': 20}
    wait_for_the_failure = faults.in_step(21, partial(time.sleep, 1))
    run = train(flags, tmp_path, faults.in_background_save(20, fill_the_disk, 0), wait_for_the_failure, nodes=2)
    assert all(run.job.exit_codes)
    assert len(logged_steps(tmp_path)) in (20, 21)
    for rank in (0, 1):
        assert 'No space left on device' in run.job.log(rank)
    assert complete_steps(tmp_path) == []


@pytest.mark.long
def test_a_failure_of_the_last_save_is_raised_on_every_rank(sft, tmp_path):
    run = train({**sft, **ASYNC}, tmp_path, faults.in_background_save(5, fill_the_disk, 0), nodes=2)
    for error in run.job.errors:
        assert 'checkpoint-5 has failed with OSError' in error
    assert complete_steps(tmp_path) == [2, 4]


@pytest.mark.long
@pytest.mark.parametrize('rank', [0, 1])
def test_an_exception_on_any_rank_waits_for_the_save(sft, tmp_path, rank):
    # The watchdog would end the job 2 s after it has learned of the exception.
    slow_write = faults.in_background_save(2, partial(time.sleep, 8), later_steps=0)
    run = train({**sft, **ASYNC}, tmp_path, slow_write, faults.in_step(3, faults.explode, rank), nodes=2)
    assert 'a made-up fault' in run.job.errors[rank]
    assert 'Waiting until' in run.job.log(rank)
    assert complete_steps(tmp_path) == [2]


def write_slowly(folder, seconds):
    """Add a block every half second, which is too little I/O for the watchdog to count."""
    with (folder / 'slow').open('wb', buffering=0) as file:
        for _ in range(2 * seconds):
            file.write(bytes(4096))
            time.sleep(0.5)


@pytest.mark.long
def test_a_slow_write_is_no_hang(sft, tmp_path):
    slow_write = faults.in_background_save(5, partial(write_slowly, tmp_path / 'checkpoint-5', 30), later_steps=0)
    run = train({**sft, **ASYNC}, tmp_path, slow_write, env={'SWIFT_GUARD_HANG_TIMEOUT': 20})
    assert 'is written to the disk. Training has ended.' in run.job.succeeded().output
    assert complete_steps(tmp_path) == [2, 4, 5]


def take_a_second_per_step():
    for step in range(1, 100):
        faults.in_step(step, partial(time.sleep, 1))()


def save_once_early():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    train_step = BaseMegatronTrainer.train_step

    def step(trainer, batches):
        trainer.args.save_steps = 2 if trainer.state.iteration < 2 else 1000
        return train_step(trainer, batches)

    BaseMegatronTrainer.train_step = step


@pytest.mark.long
def test_a_stuck_write_is_a_hang_long_before_the_next_save(sft, tmp_path):
    stuck = faults.in_background_save(2, partial(time.sleep, 1000))
    flags = {**sft, **ASYNC, 'train_iters': 90}
    run = train(flags, tmp_path, stuck, take_a_second_per_step, save_once_early, env={'SWIFT_GUARD_HANG_TIMEOUT': 20})
    assert 'so training is paused' in run.job.output
    assert report.newest(tmp_path)['kind'] == 'hang'
    assert len(logged_steps(tmp_path)) < 20


# The thread alone, with upstream's saver

TENSOR_BYTES = 1000


def peak_bytes_held(folder, cap_bytes):
    """Save 40 tensors in shards of 2 to a slow disk. Return the most bytes that were copied and not yet written."""
    import torch
    from mcore_bridge.utils import StreamingSafetensorSaver

    class SlowSaver(StreamingSafetensorSaver):
        def _save_current_shard(self):
            time.sleep(0.03)
            super()._save_current_shard()

    saver = SlowSaver(str(folder), max_shard_size=2.5 * TENSOR_BYTES / 1e9)
    held = []

    def take_snapshot(tensor):
        held.append((len(held) + 1) * TENSOR_BYTES - saver.total_size)
        return tensor

    save = BackgroundSave(folder, cap_bytes, when_over=lambda: None)
    for index in range(40):
        save.add_tensor(saver, f'weight{index}', torch.zeros(TENSOR_BYTES, dtype=torch.uint8), take_snapshot)
    save.finalize(saver)
    save.complete(lambda: None, lambda: None)
    save.wait('')
    assert len(list(folder.glob('model-*-of-00020.safetensors'))) == 20
    return max(held)


def peaks_by_cap(folder):
    return {cap: peak_bytes_held(folder / str(cap), cap * TENSOR_BYTES) / TENSOR_BYTES for cap in (0, 10, 100)}


def test_the_cap_makes_the_save_wait_for_the_disk(tmp_path):
    peaks = in_process(peaks_by_cap, tmp_path)
    assert peaks[100] > 20
    assert peaks[10] == 10
    assert peaks[0] == 3  # One shard and one tensor, which a foreground save holds too.


def test_the_default_cap_leaves_half_of_a_containers_free_memory(tmp_path, monkeypatch):
    (tmp_path / 'limit').write_text('1000\n')
    (tmp_path / 'usage').write_text('900\n')
    (tmp_path / 'memory.stat').write_text('anon 600\ninactive_file 200\nactive_file 100\n')
    monkeypatch.setattr(host_memory, '_CGROUPS', [(tmp_path, 'limit', 'usage', '')])
    assert save_memory.cap_bytes() == 200
    (tmp_path / 'limit').write_text('max\n')
    assert save_memory.cap_bytes() > 1000
    monkeypatch.setenv('SWIFT_GUARD_SAVE_MEMORY', '1GiB')
    assert save_memory.cap_bytes() == 2**30


@pytest.mark.parametrize('number, completes', [(None, True), (errno.EINVAL, True), (errno.EIO, False)])
def test_a_checkpoint_is_complete_only_after_its_files_are_flushed(tmp_path, monkeypatch, number, completes):
    (tmp_path / 'config.json').write_text('{}')
    calls = []

    def fsync(descriptor):
        calls.append(os.fstat(descriptor).st_ino)
        if number:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(background_save.os, 'fsync', fsync)
    save = BackgroundSave(tmp_path, 0, when_over=lambda: None)
    save.complete(partial(calls.append, 'complete'), partial(calls.append, 'rotate'))
    save.wait('')
    inodes = [(tmp_path / 'config.json').stat().st_ino, tmp_path.stat().st_ino]
    if completes:
        assert calls == [*inodes, 'complete', 'rotate']
    else:
        assert calls == inodes[:1]
        assert 'Input/output error' in save.failure
