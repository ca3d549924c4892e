"""`plan` and `rehearse` find no false fault in the example scripts of an ms-swift checkout.

Run with: make test-long TESTS=tests/preflight/test_upstream_examples.py EXAMPLES=path/to/ms-swift
"""

import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.harness import datasets, real_sizes, upstream_scripts
from tests.harness.checking import report_of
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE, argv

CHECKOUT = Path(os.environ.get('EXAMPLES') or 'not given').absolute()
SCRIPTS = {str(path.relative_to(CHECKOUT / 'examples')): path for path in upstream_scripts.find(CHECKOUT)}
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not os.environ.get('EXAMPLES'),
        reason='This test needs a checkout of ms-swift. Run: make test-long EXAMPLES=path/to/ms-swift',
    ),
]

# Each of these scripts differs from the others in its architecture, its method or its way of training.
REHEARSED = [
    'ascend/multi-node/megatron/node1',
    'megatron/base_to_chat',
    'megatron/dense/72b_offload',
    'megatron/embedding/qwen3_emb',
    'megatron/fp8/benchmark',
    'megatron/long_text',
    'megatron/lora/dpo',
    'megatron/lora/loss_scale',
    'megatron/lora/mtp',
    'megatron/lora/new_special_tokens',
    'megatron/mcore_bridge/full/dense',
    'megatron/mcore_bridge/full/moe',
    'megatron/moe/deepseek_v3',
    'megatron/moe/moe',
    'megatron/multimodal/dense/dpo',
    'megatron/multimodal/dense/lora',
    'megatron/multimodal/lora_llm_vit_full/sft',
    'megatron/multimodal/moe/lora',
    'megatron/multimodal/omni/dense',
    'megatron/muon',
    'megatron/pretrain',
    'megatron/reranker/qwen3_reranker',
    'megatron/rlhf/dpo/group_by_length',
    'megatron/rlhf/dpo/packing',
    'megatron/rlhf/kto/dense',
    'megatron/rlhf/rm/moe',
    'megatron/seq_cls/lora/train',
    'models/glm-4.6v/flash',
    'models/gpt_oss/mcore',
    'models/llama4/mcore',
    'yaml/megatron/sft',
]
CANNOT_BE_BUILT = ('gemma-4', 'NVIDIA-Nemotron')
AUDIO_PACKAGES = ('qwen_omni_utils', 'soundfile')  # ms-swift cannot open Qwen's Omni models without them


def stay_on_loopback():
    """Make this process raise if it looks up or connects to any host other than this machine."""

    def refuse(event, arguments):
        if event == 'socket.getaddrinfo':
            address = arguments
        elif event == 'socket.connect':
            address = arguments[1]
        else:
            return
        if isinstance(address, tuple) and address[0] not in ('127.0.0.1', 'localhost', '::1', '', None):
            raise PermissionError(f'An example tried to reach {address[0]}.')

    sys.addaudithook(refuse)


@pytest.fixture(scope='module')
def check(tmp_path_factory):
    """A function that returns the report of `plan` or `rehearse` for a script, with a local stand-in for its model."""

    @cache
    def model_flags(model_name):
        if not model_name:
            return {}
        if 'Omni' in model_name and not all(find_spec(package) for package in AUDIO_PACKAGES):
            pytest.skip(f'{model_name} needs the audio packages. Run: make install AUDIO=1')
        return in_process(real_sizes.build, model_name, tmp_path_factory.mktemp('model'))

    def run(mode, script, *options, **flags):
        flags = {**OFFLINE, **model_flags(script.model_name), **flags}
        variables = [f'{name}={value}' for name, value in script.variables.items()]
        # mcore-bridge reads USE_MCORE_GDN as it is imported, so the process must not have the CPU stack yet.
        env = {'SWIFT_GUARD_DEVICE': 'auto'} if 'USE_MCORE_GDN' in script.variables else None
        return report_of([mode, *options, *variables, 'megatron', *script.words, *argv(flags)], stay_on_loopback, env)

    return run


def test_the_checkout_has_the_examples():
    assert {f'{name}.sh' for name in REHEARSED} <= SCRIPTS.keys(), f'{CHECKOUT} is not a checkout of ms-swift.'


@pytest.mark.parametrize('name', SCRIPTS)
def test_plan(check, name):
    script = upstream_scripts.read(SCRIPTS[name], CHECKOUT)
    needs_rollouts = script.flag('rlhf_type') in ('grpo', 'gkd') or script.flag('use_ray')
    assert needs_rollouts or script.model_name, f'Add the sizes of {script.flag("model")} to real_sizes.py.'
    result = check('plan', script)
    if needs_rollouts or script.model_name.startswith(CANNOT_BE_BUILT):
        assert result.get('not_checked'), str(result)
    else:
        assert result['ok'], str(result)
        assert (result['device']['name'] == '910B') == name.startswith('ascend/')


def test_a_kernel_that_is_not_installed_is_no_fault_of_the_job(check, data):
    script = upstream_scripts.read(SCRIPTS['ascend/train/qwen3_5/qwen3_lora_megatron_npu.sh'], CHECKOUT)
    result = check('rehearse', script, '--max-ranks', 2, dataset=data['chat'])
    assert 'flash-linear-attention' in result.get('not_checked', ''), str(result)


@pytest.mark.parametrize('name', REHEARSED)
def test_rehearse(check, tmp_path, name):
    script = upstream_scripts.read(SCRIPTS[f'{name}.sh'], CHECKOUT)
    rows = datasets.write_jsonl(tmp_path / 'rows.jsonl', script.rows(tmp_path))
    result = check('rehearse', script, '--max-ranks', 4, dataset=rows)
    assert result['ok'], str(result)
