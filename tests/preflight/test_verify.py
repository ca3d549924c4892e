"""`verify` on two nodes of CPU ranks: correct jobs pass, and each fault is named."""

import json
import os
import re
import time

import pytest

from swift_guard.preflight.job import CP, EP, ETP, PP, TP
from tests.harness import long, real_sizes
from tests.harness.backends import PORTABLE
from tests.harness.checking import command, details, swift_guard, unwrapped, verify
from tests.harness.fake_npu import ascend_path
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV, in_process, python_path
from tests.harness.real_te import NEW_TE
from tests.harness.training import BF16, FSDP, OFFLOAD, PRECISION_AWARE, RESUMABLE, has_fault, without
from tests.matrix.configurations import FAMILIES, covering

CHECKS = {
    'stack',
    'devices',
    'collectives',
    'links',
    'train',
    'evaluate',
    'replicas',
    'save',
    'resume',
    'transformers',
    'kernels',
    'layout',
}
SP = {TP: 2, 'sequence_parallel': True}
PRECISIONS = {'fp32': {}, 'bf16': {**BF16, 'cross_entropy_loss_fusion': True}}
LAYOUTS = [layout for layout in covering() if layout.ranks in (2, 4)][::2][:20]


@pytest.fixture
def job(sft, tmp_path):
    return {**sft, **RESUMABLE, 'output_dir': tmp_path / 'new/out', 'attention_backend': 'auto'}


@pytest.fixture
def using(backend):
    """A function that returns the options with which `verify` uses these kernels."""
    return lambda kernels: {'import_path': backend(kernels).import_path}


@pytest.mark.parametrize(
    'kernels, precision', [(NEW_TE, 'bf16'), long(NEW_TE, 'fp32'), long(PORTABLE, 'bf16'), long(PORTABLE, 'fp32')]
)
def test_a_correct_job_passes_and_leaves_nothing(job, tiny, using, tmp_path, kernels, precision):
    flags = {**job, **tiny('qwen3_moe'), **PRECISIONS[precision], EP: 2, 'system': 'A secret prompt'}
    result = verify(flags, **using(kernels))
    assert result['ok'], str([details(result), result])
    assert details(result, 'ok').keys() >= CHECKS - {'links'}, result  # a busy machine has slow links
    assert result['flags'][EP] == 2
    assert result['devices'] == ['cpu']
    assert list(tmp_path.iterdir()) == []

    # The report is safe to share.
    first_response = json.loads(job['dataset'].read_text().splitlines()[0])['messages'][-1]['content']
    for private_text in ('secret', first_response, str(job['dataset'])):
        assert private_text not in json.dumps(result)


@pytest.mark.long
@pytest.mark.parametrize('index', range(20), ids=[str(layout) for layout in LAYOUTS])
def test_no_false_alarm(job, dpo, tiny, vision_sft, using, index):
    layout = LAYOUTS[index]
    kernels = (PORTABLE, NEW_TE)[index % 2]
    precision = ('bf16', 'bf16', 'fp32')[index % 3]
    flags = {**job, **tiny(FAMILIES[layout.model]), **layout.flags(), **PRECISIONS[precision]}
    flags.update(tuner_type=layout.tuner, packing=layout.batching == 'packing', global_batch_size=8)
    if layout.method == 'dpo':
        flags.update(rlhf_type='dpo', dataset=dpo['dataset'])
    flags['external_plugins'] = vision_sft['external_plugins']
    if layout.batching == 'padded' and precision == 'bf16':
        flags['attention_backend'] = 'flash'  # the stand-in for cuDNN knows only packed batches
    result = verify(flags, ranks=layout.ranks // 2, **using(PORTABLE if layout.cp > 1 else kernels))
    assert result['ok'], str([details(result), result])
    assert 'layout' in details(result, 'ok')


# For each patch, the model and flags of a job that needs it, and a pattern for the `layout` fault when it is off.
JOBS_BY_PATCH = {
    'sharded-grad-norm': ('qwen3', {TP: 2}, r'counts .*(word_embeddings|output_layer)'),
    'replicated-grad-norm': ('qwen3', {**SP, 'tuner_type': 'lora'}, r'counts .*lora_[AB]'),
    'expert-grad-norm': ('qwen3_moe', {**SP, EP: 2}, r'counts .*experts'),
    'expert-gradients': ('qwen3_moe', {ETP: 2}, r'gradient of \S*experts'),
    'gated-delta-gradients': ('qwen3_5', SP, r'gradient of \S*input_layernorm'),
    'mtp-context-parallel': ('Qwen3-8B', {CP: 2, 'mtp_num_layers': 1}, r'gradient of \S*(mtp|layers)'),
    'loss-normalisation': ('qwen3', {'rlhf_type': 'dpo', 'calculate_per_token_loss': True}, r'gradient of \S+'),
    'fsdp-lone-shard': (
        'qwen3_moe',
        {**FSDP, EP: 2, 'no_save_optim': True, 'gradient_accumulation_fusion': False},
        r'update of \S*experts',
    ),
    'offload-fp32-gradients': ('qwen3', {**OFFLOAD, **PRECISION_AWARE}, r'update of \S+'),
}
# These patches are tested with only one kind of kernels.
ONLY_KERNELS = {
    'expert-grad-norm': NEW_TE,
    'fsdp-lone-shard': NEW_TE,
    'offload-fp32-gradients': NEW_TE,
    'mtp-context-parallel': PORTABLE,
}


def patch_cases():
    """Return each patch with two combinations of kernels and precision, or with one where those are the same."""
    cases = []
    for patch in JOBS_BY_PATCH:
        for kernels, precision in ((PORTABLE, 'bf16'), (NEW_TE, 'fp32')):
            case = (patch, ONLY_KERNELS.get(patch, kernels), 'fp32' if 'fp32' in patch else precision)
            if case not in cases:
                cases.append(case)
    return cases


@pytest.mark.long
@pytest.mark.parametrize('patch, kernels, precision', patch_cases())
def test_a_gradient_patch_that_is_off_is_found(job, dpo, tiny, vision_sft, using, tmp_path, patch, kernels, precision):
    if not has_fault('expert-gradients' if patch == 'expert-grad-norm' else patch):
        pytest.skip('This megatron-core does not have the fault.')
    family, changes, pattern = JOBS_BY_PATCH[patch]
    # Rounding in bf16 would hide the MTP fault in a model as narrow as the tiny ones.
    model = in_process(real_sizes.build, family, tmp_path / 'model') if family in real_sizes.MODELS else tiny(family)
    flags = {**job, **model, **changes, **PRECISIONS[precision]}
    flags['external_plugins'] = vision_sft['external_plugins']
    if 'rlhf_type' in changes:
        flags['dataset'] = dpo['dataset']
    env = {'CUDA_DEVICE_MAX_CONNECTIONS': 32} if 'use_megatron_fsdp' in flags else {}
    faults = details(verify(flags, env={**env, **without(patch)}, **using(kernels)))
    assert re.search(pattern, faults.get('layout', '')), faults
    patched = verify(flags, env=env, **using(kernels))
    assert patched['ok'], str(patched)


def miscompute_the_activation():
    import torch

    silu = torch.nn.functional.silu
    torch.nn.functional.silu = lambda values, **_: silu(values * 1.25)


def miscompute_products():
    import torch

    matmul = torch.matmul

    def wrong_matmul(left, right, **kwargs):
        error = 1 if left.shape == (256, 256) else 0  # only in the product of the check `devices`
        return matmul(left, right, **kwargs) + error

    torch.matmul = wrong_matmul


def diverge_and_send_slowly():
    import torch.distributed as dist
    from swift.megatron.trainers.base import BaseMegatronTrainer

    train_step = BaseMegatronTrainer.train_step
    exchange = dist.batch_isend_irecv

    def step_and_diverge(trainer, *args):
        outcome = train_step(trainer, *args)
        if trainer.args.train_iters > 1:
            trainer.unwrapped_models[0].decoder.final_layernorm.weight.data[0] += 1e-6
        return outcome

    def slow_exchange(operations):
        time.sleep(0.2)
        return exchange(operations)

    BaseMegatronTrainer.train_step = step_and_diverge
    dist.batch_isend_irecv = slow_exchange


def add_wrongly():
    import torch.distributed as dist

    all_reduce = dist.all_reduce

    def wrong_all_reduce(tensor, *args, **kwargs):
        outcome = all_reduce(tensor, *args, **kwargs)
        if tensor.numel() > 1 << 19:
            tensor.view(-1)[5] += 1
        return outcome

    dist.all_reduce = wrong_all_reduce


def die_in_training():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    BaseMegatronTrainer.evaluate = lambda *_: os._exit(9)


@pytest.mark.parametrize(
    'fault, check, kernels, precision',
    [
        (miscompute_products, 'devices', PORTABLE, 'fp32'),
        long(add_wrongly, 'collectives', PORTABLE, 'fp32'),
        long(die_in_training, 'train', PORTABLE, 'fp32'),
        long(miscompute_the_activation, 'kernels', PORTABLE, 'bf16'),
        long(miscompute_the_activation, 'kernels', NEW_TE, 'fp32'),
    ],
)
def test_a_broken_node_is_named(job, using, tmp_path, fault, check, kernels, precision):
    detail = details(verify({**job, **PRECISIONS[precision]}, fault, **using(kernels)))[check]
    assert re.findall(r'node (\d) \(', detail) == ['1'], detail
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
@pytest.mark.parametrize('kernels', [PORTABLE, NEW_TE])
def test_a_diverged_replica_and_a_slow_link_are_named(job, using, kernels):
    result = verify(job, diverge_and_send_slowly, **using(kernels))
    assert re.match(r'decoder.final_layernorm.weight differs .* node 1', details(result)['replicas']), result
    assert re.match(r'The link between node 0 .* and node 1 .* is slow', details(result, 'warning')['links']), result


def test_nodes_that_differ_are_named_before_any_rank_starts(job):
    result = verify(job, node_env={1: without('sharded-grad-norm')})
    assert [check['name'] for check in result['checks']] == ['stack']
    assert re.search('sharded-grad-norm.*node 1', details(result)['stack'], re.DOTALL)


def test_a_node_that_never_comes_is_named(job):
    code, output = swift_guard('verify', *command(job, nodes=2), env={'SWIFT_GUARD_VERIFY_TIMEOUT': 1})
    assert code == 1, output
    assert 'Missing NODE_RANK: 1.' in unwrapped(output)


@pytest.mark.long
def test_a_script_on_four_ranks(job, tiny, tmp_path):
    flags = {**job, **tiny('qwen3_moe'), **PRECISIONS['bf16'], **SP, PP: 2, EP: 2}
    env = {**CPU_ENV, 'SWIFT_GUARD_MODE': 'verify'}
    nodes = Nodes(command(flags)[2:], nodes=2, ranks=2, env=env).wait().succeeded()
    for node in range(2):
        last_paragraph = nodes.log(node).rpartition('\n\n')[2]
        assert last_paragraph.startswith('OK       The job trains the same model as one rank')
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_on_simulated_npus(job, dpo):
    """The ranks are new interpreters here, as on any accelerator."""
    flags = {**job, **BF16, 'rlhf_type': 'dpo', 'dataset': dpo['dataset'], TP: 2, 'attention_backend': None}
    env = {'SWIFT_GUARD_MODE': 'verify', 'PYTHONPATH': python_path(ascend_path())}
    output = Nodes(command(flags)[2:], ranks=2, env=env).wait(900).succeeded().output
    assert re.search('1 x 2 ranks on Ascend.*The job trains the same model as one rank', output, re.DOTALL), output
