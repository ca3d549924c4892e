from tests.harness import datasets
from tests.harness.training import train, without


def test_saves_and_evaluations_land_on_the_ends(sft, tmp_path):
    """An epoch is 1.75 steps."""
    path = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.chat_rows(7))
    flags = {**sft, 'dataset': path, 'val_dataset': path, 'micro_batch_size': 1, 'eval_iters': 1}
    flags.update(train_iters=None, num_train_epochs=3, save_strategy='epoch')
    for name, env, steps in (('stock', without('epoch-ends'), [1, 2, 3, 4, 5]), ('patched', None, [1, 3, 5])):
        train(flags, tmp_path / name, env=env).job.succeeded()
        assert sorted(int(each.name[11:]) for each in (tmp_path / name).glob('checkpoint-*')) == steps
        assert (tmp_path / name / 'logging.jsonl').read_text().count('"eval_loss"') == len(steps)
