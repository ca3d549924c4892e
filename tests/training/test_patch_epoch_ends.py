"""Saves and evaluations by epoch happen at the end of each epoch."""

from swift_guard.run import completion
from tests.harness import datasets
from tests.harness.auditing import flagged
from tests.harness.training import train, without


def test_saves_and_evaluations_happen_at_the_end_of_each_epoch(sft, tmp_path):
    """An epoch is 1.75 steps."""
    path = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.chat_rows(7))
    flags = {**sft, 'dataset': path, 'val_dataset': path, 'micro_batch_size': 1, 'eval_iters': 1}
    flags.update(train_iters=None, num_train_epochs=3, save_strategy='epoch')
    for name, env, steps in (('unpatched', without('epoch-ends'), [1, 2, 3, 4, 5]), ('patched', None, [1, 3, 5])):
        train(flags, tmp_path / name, env=env).job.succeeded()
        saved_steps = [completion.step_of(folder) for folder in (tmp_path / name).glob('checkpoint-*')]
        assert sorted(saved_steps) == steps
        assert (tmp_path / name / 'logging.jsonl').read_text().count('"eval_loss"') == len(steps)
    assert 'epoch-ends' in flagged(tmp_path / 'unpatched')
    assert 'epoch-ends' not in flagged(tmp_path / 'patched')
