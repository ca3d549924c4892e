"""A plugin may wrap any method of upstream's trainers, and still gets unpatched ms-swift's losses.

Where the plugin sees other calls than in unpatched ms-swift, a patch's `contract` must say so.
`make test` wraps all methods at once, and a few alone. The long tests wrap each method alone.
"""

import ast
import json
from functools import cache, partial

import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import source
from tests.harm import pass_through
from tests.harm.test_observers import ALL_OPTIONS
from tests.harness import datasets
from tests.harness.methods import RERANKER_TOKENS, method_job
from tests.harness.ranks import in_process
from tests.harness.training import as_unpatched, logged_steps, train

OPTIONS = {'defaults': {}, 'all-options': {**ALL_OPTIONS, 'SWIFT_GUARD_RESUME': 'auto'}}
WAYS = ('subclass', 'assignment')
_BASES = {'base': 'BaseMegatronTrainer', 'rlhf_mixin': 'MegatronRLHFTrainer'}
# The methods whose calls or shapes differ from unpatched ms-swift's, each with the patch that lists the reason.
DIFFERING = {'call_event': 'throughput', '_log_callback': 'throughput', '_aggregated_metrics': 'balance'}
QUICK = {
    ('lora', 'merge_lora_adapters', 'subclass', 'defaults'),
    ('dpo', '_create_dataloader', 'assignment', 'defaults'),
}


def defined_in(module, name):
    """Read the methods from upstream's source, because collecting tests must not import it."""
    kind = source.find(f'swift.megatron.trainers.{module}:{name}')
    return [node.name for node in kind.body if isinstance(node, ast.FunctionDef)]


def methods_to_try(job):
    """SFT and DPO try every method. The other jobs try those that are particular to them."""
    if job == 'lora':
        return ['merge_lora_adapters', 'unmerge_lora_adapters', '_prepare_peft_model', 'save_checkpoint', 'copy_path']
    classes = [pass_through.TRAINERS[job]]
    if job in ('sft', 'dpo'):
        classes += list(_BASES.items())[: 1 if job == 'sft' else 2]
    return sorted({method for module, name in classes for method in defined_in(module, name)})


@pytest.fixture(scope='module')
def flags_of(sft, dpo, tmp_path_factory):
    @cache
    def flags(job):
        folder = tmp_path_factory.mktemp(job)
        if job == 'lora':
            return {
                **flags('sft'),
                'tuner_type': 'lora',
                'lora_dropout': 0,
                'merge_lora': True,
                'save_safetensors': True,
            }
        if job in ('sft', 'dpo'):
            job_flags = {**(dpo if job == 'dpo' else sft), 'padding_free': job == 'dpo'}
            rows = datasets.write_jsonl(folder / 'val.jsonl', datasets.preference_rows(8))
        elif job == 'kto':
            labelled = [{**row, 'label': index % 2 == 0} for index, row in enumerate(datasets.chat_rows(16))]
            rows = datasets.write_jsonl(folder / 'rows.jsonl', labelled)
            job_flags = {**sft, 'rlhf_type': 'kto', 'dataset': rows}
        else:
            name = {'rm': 'rm', 'embedding': 'infonce', 'reranker': 'pointwise_reranker'}[job]
            job_flags = method_job(name, sft, folder, rows=16)
            rows = job_flags['dataset']
            if job == 'rm':  # unpatched ms-swift crashes on the `margin` column
                datasets.write_jsonl(rows, datasets.preference_rows(16))
        # Full global batches, which unpatched ms-swift evaluates correctly too.
        validation = {'val_dataset': rows} if job != 'reranker' else {}  # its metrics need scikit-learn
        return {**job_flags, **validation, 'train_iters': 2, 'save_safetensors': False, 'no_save_optim': False}

    return flags


def run(flags, job, methods, way, env, folder):
    """Return the losses of the steps and evaluations, and the last rank's calls."""
    setup = partial(pass_through.install, job, methods, way)
    finished = train(flags, folder, setup, ranks=2, env={**RERANKER_TOKENS, **env}).job.succeeded()
    steps = logged_steps(folder)
    losses = [step[name] for step in steps for name in ('loss', 'grad_norm')] + evaluation_losses(folder)
    return losses, finished.results[-1]


def evaluation_losses(folder):
    rows = map(json.loads, (folder / 'logging.jsonl').read_text().splitlines())
    return [row['eval_loss'] for row in rows if 'eval_loss' in row]


@pytest.fixture(scope='module')
def unpatched(flags_of, tmp_path_factory):
    """Unpatched ms-swift does not care which methods are wrapped, so one job records them all."""

    @cache
    def outcome(job, way):
        methods = list(in_process(pass_through.methods_of, job))
        return run(flags_of(job), job, methods, way, as_unpatched(), tmp_path_factory.mktemp('unpatched'))

    return outcome


def declared(method, options):
    """Whether this method's calls are known to differ, and the patch that causes that says so in its contract."""
    patch = next((patch for patch in PATCHES if patch.name == DIFFERING.get(method)), None)
    return bool(patch and method in patch.contract and (options == 'all-options' or not patch.setting))


def undeclared_differences(calls, expected_calls, options):
    differences = []
    for method, seen in calls.items():
        expected = expected_calls[method]
        if seen != expected and not declared(method, options):
            differences.append(f'{method}:\n  only here: {dict(seen - expected)}\n  missing: {dict(expected - seen)}')
    return '\n'.join(differences)


def check(flags_of, unpatched, folder, job, methods, way, options):
    expected_losses, expected_calls = unpatched(job, way)
    losses, calls = run(flags_of(job), job, methods, way, OPTIONS[options], folder)
    assert losses == pytest.approx(expected_losses, rel=1e-4, abs=1e-5)
    differences = undeclared_differences(calls, expected_calls, options)
    if differences:
        pytest.fail(differences, pytrace=False)


def cases(keys, quick):
    return [pytest.param(*key, marks=[] if key in quick else [pytest.mark.long]) for key in keys]


EVERY_JOB = [(job, way, options) for job in pass_through.TRAINERS for way in WAYS for options in OPTIONS]


@pytest.mark.parametrize(
    'job, way, options', cases(EVERY_JOB, {('sft', 'subclass', 'all-options'), ('dpo', 'assignment', 'defaults')})
)
def test_all_methods_at_once(flags_of, unpatched, tmp_path, job, way, options):
    methods = list(unpatched(job, way)[1])
    assert set(methods_to_try(job)) <= set(methods)
    check(flags_of, unpatched, tmp_path, job, methods, way, options)


@pytest.mark.parametrize(
    'job, method, way, options',
    cases([(job, method, way, options) for job, way, options in EVERY_JOB for method in methods_to_try(job)], QUICK),
)
def test_one_method(flags_of, unpatched, tmp_path, job, method, way, options):
    check(flags_of, unpatched, tmp_path, job, [method], way, options)


def test_a_difference_that_no_patch_declares_is_job_flags(unpatched):
    _, calls = unpatched('sft', 'subclass')
    assert undeclared_differences(calls, calls, 'defaults') == ''
    twice = {'compute_eval_metrics': calls['compute_eval_metrics'] + calls['compute_eval_metrics']}
    assert undeclared_differences(twice, calls, 'defaults').startswith('compute_eval_metrics:')
