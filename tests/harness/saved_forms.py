"""The loss of a saved model or adapter in transformers and PEFT. ms-swift only turns rows into tokens."""

import json

from tests.harness.config_models import is_multimodal
from tests.harness.ranks import in_process, run_ranks
from tests.harness.reference import _sft_loss, encode
from tests.harness.tiny_models import VISION_MODELS
from tests.harness.training import argv


def _loss(flags, folder):
    """Load the folder in this process, and return its loss on the validation rows."""
    import peft
    import torch
    import transformers

    multimodal = flags['model_type'] in VISION_MODELS or is_multimodal(flags['model_type'])
    auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    is_adapter = (folder / 'adapter_config.json').exists()
    model = auto_class.from_pretrained(flags['model'] if is_adapter else folder, dtype=torch.float32)
    if is_adapter:
        model = peft.PeftModel.from_pretrained(model, folder)
    with torch.no_grad():
        return _sft_loss(
            lambda inputs: model.eval()(**inputs), None, encode({**flags, 'dataset': flags['val_dataset']})
        ).item()


def loss_in_transformers(flags, folder):
    """Return the loss of a saved model or adapter on the job's validation rows."""
    return in_process(_loss, flags, folder)


def evaluations(run, metric='eval_loss'):
    """Return the values of a metric from each evaluation of a run."""
    run.job.succeeded()
    rows = map(json.loads, (run.output_dir / 'logging.jsonl').read_text().splitlines())
    return [row[metric] for row in rows if metric in row]


def validated(flags, folder):
    """Return the flags, changed to two large steps and then an evaluation on the first four rows."""
    path = folder / 'validation.jsonl'
    path.write_text(''.join(flags['dataset'].read_text().splitlines(keepends=True)[:4]))
    return {**flags, 'val_dataset': path, 'train_iters': 2, 'lr': 2e-2}


def _export(words, megatron):
    import swift.megatron
    import swift.pipelines

    (swift.megatron.megatron_export_main if megatron else swift.pipelines.export_main)(words)


def export(flags, *, megatron, **options):
    """Run `megatron export` or `swift export`, and return the finished `Job`."""
    return run_ranks(_export, argv({'use_hf': True, **flags}), megatron, **options)
