"""Helpers for the tests: real ms-swift jobs on CPU ranks, with tiny models. Start with training.py.

Three words are used throughout:

- `flags` is a dictionary of a job's flags, without their dashes. A flag whose value is None is left out.
- A "setup" is a function that runs in each rank before training, to plant a fault or to watch something. It may return
  a function, which is called after training to get the rank's result.
- `env` is a dictionary of environment variables. `without('my-fix')` gives the one that switches a patch off.

Running a job
    training.py            `train` runs upstream's entry point on forked ranks, in a few seconds.
    ranks.py               Any function on forked ranks. A fork server imports the stack once, through preload.py.
    nodes.py               A real command through torchrun, on several "nodes" over loopback. Also a fresh interpreter.
    launching.py           Upstream's launcher, with ranks that run only a few lines of Python.
    checking.py            `swift-guard plan`, `rehearse` and `verify`.
    preparing.py           Only the preparation of a dataset.
    reading.py             Only the loading of a dataset file.
    supervised.py          Which text of a row counts towards the loss.

Models, data and jobs
    tiny_models.py         Tiny random models that can be trained. vision_plugin.py adapts Qwen3.5's template to them.
    architectures.py       A config without weights for each architecture. real_sizes.py has those of public models.
    published.py           Model folders around the published config.json files in $PUBLISHED_CONFIGS.
    config_models.py       A tiny model of each architecture, with any config key changed.
    mlp_models.py          Tiny models whose MLPs or experts are stored in different ways.
    adapter_models.py      Tiny models whose checkpoints and modules have different names.
    media_models.py        Tiny Qwen3-VL, Qwen3-Omni and GLM-4.5V, and rows with images and videos.
    latent_attention.py    A tiny DeepSeek-V3. routers.py has a model whose routers have biases.
    datasets.py            Seeded rows.
    methods.py             A small job for each training method.
    examples.py            The jobs in examples/. upstream_scripts.py reads those of an ms-swift checkout.

Expected results
    reference.py           The same training in plain transformers, with method_losses.py and preference_losses.py.
    saved_forms.py         The loss of a saved model or adapter, in transformers and PEFT.
    console_samples.py     The samples of output in the README and the manual.
    tensors.py             Reading and comparing named tensors.
    saving.py              What a save copies and writes, with and without the patches that speed it up.
    micro_batches.py       Which samples each rank trained on.
    exactness.py           The exact gradients of each step, and the reads from the simulated NPU.
    auditing.py            What `swift-guard audit` finds in a run.

Faults
    faults.py              Make a rank crash, hang or get a signal. fault_plugin.py does so for a real command.
    slowing.py             Make one rank slow.
    mounts.py              Private mounts, such as a full disk. network_fs.py imitates network file systems.
    trackers.py            The real wandb and swanlab libraries, with mock servers.
    slurm.py               A real Slurm cluster of two nodes.

Simulated hardware
    backends.py            Choose between the portable kernels and Transformer Engine.
    real_te/               Transformer Engine's own Python code on CPU ranks, loaded with the help of rewriting.py.
    fake_hopper/           Flash-attention kernels for Transformer Engine, which can be broken on purpose.
    real_fa3/              The real FlashAttention-3 binary.
    fla_node.py            The real flash-linear-attention, with interpreted_triton.py.
    fake_npu/              Ranks on simulated Ascend NPUs.

Other releases
    releases.py            Skip or adapt a test, depending on the installed releases.
    checkouts.py           A changed copy of ms-swift.
    released.py            The files that earlier releases of swift-guard stored.

Small tools: probes.py, simulated_run.py and waiting.py.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = Path(sys.prefix, 'fixtures')  # filled by scripts/install_fixtures.py


def long(*values, **options):
    """Return one case of a parametrized test, marked `long` so that `make test` leaves it out."""
    import pytest  # ranks and benchmarks import this package too

    return pytest.param(*values, marks=pytest.mark.long, **options)


def release_folder(requirement):
    """Return the folder into which `make install` put one line of requirements/fixtures.txt."""
    folder = FIXTURES / requirement
    assert folder.is_dir(), f'{folder} is missing. Run `make install`.'
    return folder


def pretend_installed(folder, distribution, version, requires=()):
    """Write pip's record of a distribution, without its code. Return the environment in which it seems installed."""
    info = folder / f'{distribution.replace("-", "_")}-{version}.dist-info'
    info.mkdir(parents=True)
    lines = ['Metadata-Version: 2.1', f'Name: {distribution}', f'Version: {version}']
    lines += [f'Requires-Dist: {requirement}' for requirement in requires]
    lines += ['Provides-Extra: megatron'] if 'megatron"' in ''.join(requires) else []
    (info / 'METADATA').write_text('\n'.join(lines) + '\n')
    (info / 'top_level.txt').write_text(distribution.replace('-', '_'))
    return {'PYTHONPATH': folder}


def pretend_clone(folder, distribution, version):
    """Write a package that has only upstream's version file. Return the environment that imports this package."""
    parts = zip(('MAJOR', 'MINOR', 'PATCH'), version.split('.'), strict=True)
    file, source = {
        'ms-swift': ('swift/version.py', f"__version__ = '{version}'\n"),
        'megatron-core': ('megatron/core/package_info.py', ''.join(f'{name} = {part}\n' for name, part in parts)),
    }[distribution]
    path = folder / file
    path.parent.mkdir(parents=True)
    path.write_text(source)
    path.with_name('__init__.py').touch()
    return {'PYTHONPATH': folder}
