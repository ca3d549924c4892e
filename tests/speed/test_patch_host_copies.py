"""Only the rank that writes copies weights to the host. tests/harness/saving.py says what counts as a copy."""

import pytest

from tests.harness import long
from tests.harness.saving import assert_same_results, saves_of
from tests.harness.training import without

OFF_AND_ON = {'off': without('host-copies'), 'on': {}, 'off in chunks': without('host-copies'), 'on in chunks': {}}
SMALL_OBJECTS_BYTES = 64  # `all_gather_object` copies a few bytes to the host
TP2 = {'tensor_model_parallel_size': 2}
PP2 = {'pipeline_model_parallel_size': 2}
LORA = {'tuner_type': 'lora', 'merge_lora': True}


@pytest.mark.parametrize(
    'family, flags, ranks',
    [
        pytest.param('qwen3', TP2, 2, id='TP'),
        long('qwen3', {**TP2, **PP2}, 4, id='TP and PP'),
        long('qwen3', {**TP2, **PP2, **LORA}, 4, id='LoRA with TP and PP'),
        long('qwen3_moe', {**PP2, 'expert_model_parallel_size': 2}, 4, id='separate experts with EP and PP'),
        long('qwen3_5', {}, 2, id='vision tower'),
    ],
)
def test_only_the_writer_copies_to_the_host(sft, vision_sft, tiny, tmp_path, family, flags, ranks):
    job = vision_sft if family == 'qwen3_5' else sft
    by_rank = saves_of({**job, **tiny(family), **flags}, tmp_path, OFF_AND_ON, ranks=ranks)
    assert_same_results(by_rank)
    writer, *others = by_rank
    assert writer['on'].requested_on_host >= writer['on'].saved / 2
    for saves in others:
        assert saves['off'].requested_on_host == writer['off'].requested_on_host
        assert saves['on'].requested_on_host < SMALL_OBJECTS_BYTES
        assert saves['on in chunks'].requested_on_host < SMALL_OBJECTS_BYTES
    if flags and writer['off in chunks'].collectives != writer['off'].collectives:  # older releases have no chunks
        assert writer['on in chunks'].copied < writer['off in chunks'].copied


def wrap_the_gather(trainer):
    """Wrap one of the bridge's methods, as a plugin may."""
    gather = trainer.bridge._all_gather_tp
    trainer.bridge._all_gather_tp = lambda *args: gather(*args)


@pytest.mark.long
def test_a_plugin_in_the_gather_keeps_upstreams_copies(sft, tmp_path):
    by_rank = saves_of({**sft, **TP2}, tmp_path, OFF_AND_ON, wrap_the_gather, ranks=2)
    assert_same_results(by_rank)
    assert by_rank[1]['on'].requested_on_host == by_rank[1]['off'].requested_on_host
    assert by_rank[1]['on'].requested_on_host > SMALL_OBJECTS_BYTES
