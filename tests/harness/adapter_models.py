"""Tiny models whose checkpoints and modules have different names, and the flags of a LoRA job on each."""

from tests.harness import architectures, config_models, datasets, tiny_models
from tests.harness.ranks import in_process
from tests.harness.saved_forms import validated


def _build(model_type, folder, changes):
    model = config_models.make_model(model_type, changes)
    model.save_pretrained(folder)
    model.config.image_token_id = 268  # Keeps the tokenizer's ids within the vocabulary.
    architectures._save_processor(model.config, folder)


def lora_job(model_type, sft, folder, changes=None):
    """Build the model in `folder`, with these keys changed. Return the flags of two large steps and an evaluation."""
    in_process(_build, model_type, folder / 'model', changes)
    model = {'model': folder / 'model', 'model_type': model_type, 'template': 'chatml', 'padding_free': False}
    return validated({**sft, **model, 'tuner_type': 'lora', 'merge_lora': False}, folder)


def _build_embedding_model(folder):
    config_models.make_model('qwen3', {'tie_word_embeddings': True}).model.save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)


def embedding_job(sft, folder):
    """Build a Qwen3-Embedding, which is saved without its output layer. Return the flags of two large LoRA steps."""
    in_process(_build_embedding_model, folder / 'model')
    rows = []
    for index in range(8):
        question = [{'role': 'user', 'content': f'question {index}'}]
        answer = [{'role': 'user', 'content': f'answer {index}'}]
        rows.append({'messages': question, 'positive_messages': [answer]})
    return {
        **sft,
        'model': folder / 'model',
        'model_type': 'qwen3_emb',
        'template': 'qwen3_emb',
        'task_type': 'embedding',
        'loss_type': 'infonce',
        'dataset': datasets.write_jsonl(folder / 'pairs.jsonl', rows),
        'tuner_type': 'lora',
        'train_iters': 2,
        'lr': 2e-2,
    }
