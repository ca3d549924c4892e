"""`megatron export` keeps the trained MTP weights."""

from tests.harness.auditing import flagged
from tests.harness.ranks import run_ranks
from tests.harness.tensors import read_checkpoint, worst_difference
from tests.harness.training import FP32, OFFLINE, RESUMABLE, argv, train, without


def export(flags):
    from swift.megatron import megatron_export_main

    megatron_export_main(argv(flags))


def test_trained_mtp_weights_are_exported(vision_sft, tmp_path):
    flags = {**vision_sft, **RESUMABLE, 'mtp_num_layers': 1, 'train_iters': 1}
    checkpoint = train(flags, tmp_path / 'trained').checkpoint(1)
    trained = {name: array for name, array in read_checkpoint(checkpoint).items() if name.startswith('mtp.')}

    def error_of_export(name, env=None):
        flags = {**OFFLINE, **FP32, 'mcore_model': checkpoint, 'to_hf': True, 'output_dir': tmp_path / name}
        run_ranks(export, flags, env=env).succeeded()
        return worst_difference(read_checkpoint(tmp_path / name), trained)[0]

    assert error_of_export('unpatched', without('export-mtp')) > 1e-3
    assert error_of_export('patched') == 0
    assert 'export-mtp' in flagged(tmp_path / 'unpatched')
    assert 'export-mtp' not in flagged(tmp_path / 'patched')
    assert 'export-mtp' not in flagged(tmp_path / 'trained')
