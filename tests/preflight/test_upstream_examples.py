"""`make test-examples EXAMPLES=path`: no false fault on the examples of an ms-swift checkout."""

import os
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.harness import datasets, real_sizes, upstream_scripts
from tests.harness.checking import report_of
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE, argv

CHECKOUT = Path(os.environ.get('EXAMPLES') or 'not given').absolute()
SCRIPTS = {str(path.relative_to(CHECKOUT / 'examples')): path for path in upstream_scripts.find(CHECKOUT)}
pytestmark = [pytest.mark.long, pytest.mark.skipif(not os.environ.get('EXAMPLES'), reason='EXAMPLES is not set')]

# Each differs from the others in its architecture, its method or its way of training.
REHEARSED = """
    ascend/multi-node/megatron/node1
    megatron/base_to_chat megatron/dense/72b_offload megatron/embedding/qwen3_emb megatron/fp8/benchmark
    megatron/long_text megatron/lora/dpo megatron/lora/loss_scale megatron/lora/mtp megatron/lora/new_special_tokens
    megatron/mcore_bridge/full/dense megatron/mcore_bridge/full/moe megatron/moe/deepseek_v3 megatron/moe/moe
    megatron/multimodal/dense/dpo megatron/multimodal/dense/lora megatron/multimodal/lora_llm_vit_full/sft
    megatron/multimodal/moe/lora megatron/multimodal/omni/dense megatron/muon megatron/pretrain
    megatron/reranker/qwen3_reranker megatron/rlhf/dpo/group_by_length megatron/rlhf/dpo/packing
    megatron/rlhf/kto/dense megatron/rlhf/rm/moe megatron/seq_cls/lora/train models/glm-4.6v/flash
    models/gpt_oss/mcore models/llama4/mcore yaml/megatron/sft
"""
CANNOT_BE_BUILT = ('gemma-4', 'NVIDIA-Nemotron')


def stay_on_loopback():
    def refuse(event, arguments):
        address = {'socket.getaddrinfo': arguments, 'socket.connect': arguments[1:] and arguments[1]}.get(event)
        if isinstance(address, tuple) and address[0] not in ('127.0.0.1', 'localhost', '::1', '', None):
            raise PermissionError(f'An example tried to reach {address[0]}.')

    sys.addaudithook(refuse)


@pytest.fixture(scope='module')
def check(tmp_path_factory):
    model = cache(lambda name: in_process(real_sizes.build, name, tmp_path_factory.mktemp('model')))

    def run(mode, script, *options, **flags):
        flags = {**OFFLINE, **(model(script.model_name) if script.model_name else {}), **flags}
        variables = [f'{name}={value}' for name, value in script.variables.items()]
        # mcore-bridge reads this one as it is imported, so the process must not have the CPU stack yet.
        env = {'SWIFT_GUARD_DEVICE': 'auto'} if 'USE_MCORE_GDN' in script.variables else None
        return report_of([mode, *options, *variables, 'megatron', *script.words, *argv(flags)], stay_on_loopback, env)

    return run


def test_the_checkout_has_the_examples():
    assert {f'{name}.sh' for name in REHEARSED.split()} <= SCRIPTS.keys(), f'{CHECKOUT} is no checkout of ms-swift.'


@pytest.mark.parametrize('name', SCRIPTS)
def test_plan(check, name):
    script = upstream_scripts.read(SCRIPTS[name], CHECKOUT)
    rolls_out = script.flag('rlhf_type') in ('grpo', 'gkd') or script.flag('use_ray')
    assert rolls_out or script.model_name, f'Add the sizes of {script.flag("model")} to real_sizes.py.'
    found = check('plan', script)
    if rolls_out or script.model_name.startswith(CANNOT_BE_BUILT):
        assert found.get('not_checked'), str(found)
    else:
        assert found['ok'], str(found)
        assert (found['device']['name'] == '910B') == name.startswith('ascend/')


def test_a_kernel_that_is_not_installed_is_no_fault_of_the_job(check, data):
    script = upstream_scripts.read(SCRIPTS['ascend/train/qwen3_5/qwen3_lora_megatron_npu.sh'], CHECKOUT)
    found = check('rehearse', script, '--max-ranks', 2, dataset=data['chat'])
    assert 'flash-linear-attention' in found.get('not_checked', ''), str(found)


@pytest.mark.parametrize('name', REHEARSED.split())
def test_rehearse(check, tmp_path, name):
    script = upstream_scripts.read(SCRIPTS[f'{name}.sh'], CHECKOUT)
    rows = datasets.write_jsonl(tmp_path / 'rows.jsonl', script.rows(tmp_path))
    found = check('rehearse', script, '--max-ranks', 4, dataset=rows)
    assert found['ok'], str(found)
