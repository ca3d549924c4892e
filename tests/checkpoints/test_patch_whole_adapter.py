import pytest

from tests.harness import long
from tests.harness.saved_forms import evaluations, loss_in_transformers, validated
from tests.harness.training import as_stock, train, without

OFF = without('whole-adapter')
BOTH_ENDS = {'modules_to_save': ['word_embeddings', 'output_layer']}


@pytest.fixture
def job(sft, tiny, tmp_path):
    return lambda family, flags: validated({**sft, **tiny(family), 'tuner_type': 'lora', **flags}, tmp_path)


def agrees(flags, folder, **options):
    run = train({**flags, 'merge_lora': False}, folder, **options)
    return evaluations(run) == [pytest.approx(loss_in_transformers(flags, run.checkpoint(2)), rel=1e-5)]


@pytest.mark.parametrize(
    'family, flags', [('llama', BOTH_ENDS), long('qwen2', {'lora_bias': 'all'})], ids=['tied', 'bias']
)
def test_peft_gets_the_trainers_loss(job, tmp_path, family, flags):
    assert not agrees(job(family, flags), tmp_path / 'stock', env=OFF)
    assert agrees(job(family, flags), tmp_path / 'patched')


@pytest.mark.long
def test_peft_loads_an_moe_adapter(job, tmp_path):
    with pytest.raises(AssertionError, match='does not work with lora_dropout'):
        agrees(job('qwen3_moe', {}), tmp_path / 'stock', env=OFF)
    assert agrees(job('qwen3_moe', {}), tmp_path / 'patched')


@pytest.mark.long
def test_one_end_of_a_tied_pair_in_a_pipeline(job, tmp_path):
    flags = job('llama', {'modules_to_save': ['word_embeddings'], 'pipeline_model_parallel_size': 2})
    assert train(flags, tmp_path / 'stock', ranks=2, env=OFF, timeout=25).job.exit_codes == [None, None]
    assert agrees(flags, tmp_path / 'patched', ranks=2)


@pytest.mark.long
def test_stock_reads_the_adapter(job, tmp_path):
    flags = {**job('llama', BOTH_ENDS), 'merge_lora': False}
    first = train(flags, tmp_path / 'first')
    again = train({**flags, 'adapters': first.checkpoint(2), 'lr': 0}, tmp_path / 'again', env=as_stock())
    assert evaluations(again) == pytest.approx(evaluations(first), rel=1e-6)
