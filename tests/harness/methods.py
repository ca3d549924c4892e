"""A small job for each training method."""

import shutil

import numpy as np

from tests.harness import datasets

RERANKER_TOKENS = {'GENERATIVE_RERANKER_POSITIVE_TOKEN': 'y', 'GENERATIVE_RERANKER_NEGATIVE_TOKEN': 'n'}
LAYOUTS = {
    'one-rank': {},
    'tp2': {'tensor_model_parallel_size': 2},
    'tp2-sp': {'tensor_model_parallel_size': 2, 'sequence_parallel': True},
    'pp2': {'pipeline_model_parallel_size': 2},
    'cp2': {'context_parallel_size': 2},
    'dp2': {'micro_batch_size': 1},
    'padded': {'padding_free': False},
}


def ranks_for(layout):
    """Return the number of ranks that a key of LAYOUTS needs."""
    return 2 if '2' in layout else 1


def with_a_head(model, labels, folder):
    """Copy a model into the folder, add a seeded score head with this many outputs, and return the folder."""
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(model, folder)
    weights = load_file(folder / 'model.safetensors')
    head = np.random.default_rng(0).normal(0, 0.1, (labels, 32)).astype(np.float32)
    save_file({**weights, 'score.weight': head}, folder / 'model.safetensors', metadata={'format': 'pt'})
    return folder


def _classes(kind, labels):
    return {'task_type': 'seq_cls', 'problem_type': kind, 'num_labels': labels, 'use_chat_template': True}


def _asked(row, **others):
    return {'messages': row['messages'][:1], **others}


def _with_documents(row, index, negatives, role='user'):
    good, bad = ([{'role': role, 'content': f'{row["messages"][1]["content"]} {end}'}] for end in ('', index))
    return _asked(row, positive_messages=[good], **({'negative_messages': [bad]} if negatives else {}))


def _weighed(row, index):
    return {'messages': [row['messages'][0], {**row['messages'][1], 'loss_scale': 0.5 + index % 3}]}


# A method's name -> its flags, and a function that makes its row from a chat row and that row's index.
METHODS = {
    'pt': ({'use_chat_template': False, 'loss_scale': 'all'}, lambda row, i: {'messages': row['messages'][1:]}),
    'dft': ({'enable_dft_loss': True}, lambda row, i: row),
    'weights': ({'is_binary_loss_scale': False}, _weighed),
    'per-batch': ({'calculate_per_token_loss': False}, lambda row, i: row),
    'channels': ({'enable_channel_loss': True}, lambda row, i: {**row, 'channel': 'ab'[i % 3 == 0]}),
    'rm': (
        {'rlhf_type': 'rm', 'center_rewards_coefficient': 0.1},
        lambda row, i: {**row, 'rejected_response': f'no {i}', 'margin': i % 3 / 4},
    ),
    'classes': (_classes('single_label_classification', 3), lambda row, i: _asked(row, label=i % 3)),
    'labels': (_classes('multi_label_classification', 3), lambda row, i: _asked(row, label=[0, 2][: 1 + i % 2])),
    'regression': (_classes('regression', 1), lambda row, i: _asked(row, label=i % 4 / 3)),
    'infonce': ({'task_type': 'embedding', 'loss_type': 'infonce'}, lambda row, i: _with_documents(row, i, True)),
    **{
        kind: (
            {'task_type': 'embedding', 'loss_type': kind},
            lambda row, i: {**_with_documents(row, i, False), 'label': float(i % 3 > 0)},
        )
        for kind in ('cosine_similarity', 'contrastive')
    },
    **{
        kind: (
            {'task_type': 'generative_reranker', 'loss_type': kind},
            lambda row, i: _with_documents(row, i, True, 'assistant'),
        )
        for kind in ('pointwise_reranker', 'listwise_reranker')
    },
}


def method_job(name, sft, folder, rows=12):
    """Write the dataset for a key of METHODS, and return the flags of a job of three steps."""
    own, make_row = METHODS[name]
    data = [make_row(row, index) for index, row in enumerate(datasets.chat_rows(rows))]
    flags = {**sft, **own, 'train_iters': 3, 'adam_eps': 1e-3, 'save_safetensors': False}
    if labels := own.get('num_labels', 'rlhf_type' in own):
        flags['model'] = with_a_head(sft['model'], int(labels), folder / 'model')
    return {**flags, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', data)}
