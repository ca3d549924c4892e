"""The losses of the other training methods and of SFT's options, from their definitions, one row at a time."""

from tests.harness.tiny_models import tokenizer


def _forward(model, tokens):
    import torch

    return model({'input_ids': torch.tensor([tokens]), 'use_cache': False, 'output_hidden_states': True})


def _last_state(model, tokens):
    return _forward(model, tokens).hidden_states[-1][0, -1]


def _tokens(flags, model, rows, head):
    """Return the mean cross-entropy over the supervised tokens, with DFT or loss weights if the job has them."""
    import torch

    total = count = 0
    for row in rows:
        labels = torch.tensor(row['labels'][1:])
        each = torch.nn.functional.cross_entropy(
            _forward(model, row['input_ids']).logits[0, :-1], labels, reduction='none'
        )
        if flags.get('enable_dft_loss'):
            each = each * (-each).exp().detach()
        if row.get('loss_scale'):
            each = each * torch.tensor(row['loss_scale'][1:])
        total, count = total + each.sum(), count + (labels != -100).sum()
    return total / count


def _reward(flags, model, rows, head):
    """Return a reward model's pairwise loss."""
    import torch

    total = 0
    for row in rows:
        good, bad = ((head @ _last_state(model, row[f'{side}_input_ids']))[0] for side in ('chosen', 'rejected'))
        total += torch.nn.functional.softplus(row.get('margin', 0) + bad - good)
        total += flags.get('center_rewards_coefficient', 0) * (good + bad) ** 2
    return total / len(rows)


def _classes(flags, model, rows, head):
    """Return the loss of sequence classification or regression."""
    import torch

    def of_row(scores, label):
        if flags['problem_type'] == 'single_label_classification':
            return scores.logsumexp(0) - scores[label]
        if flags['problem_type'] == 'regression':
            return (scores - torch.tensor(label)).square().mean()
        signs = torch.tensor([-1 if index in label else 1 for index in range(len(scores))])
        return torch.nn.functional.softplus(signs * scores).mean()

    return sum(of_row(head @ _last_state(model, row['input_ids']), row['label']) for row in rows) / len(rows)


def _embedding(flags, model, rows, head):
    """Return an embedding model's loss."""
    import torch

    def vectors(token_lists):
        states = torch.stack([_last_state(model, tokens) for tokens in token_lists])
        return states / states.norm(dim=1, keepdim=True)

    anchors, positives = (vectors(row[f'{part}_input_ids'] for row in rows) for part in ('anchor', 'positive'))
    cosines = (anchors * positives).sum(1)
    if flags['loss_type'] == 'infonce':
        documents = torch.cat([positives, vectors(tokens for row in rows for tokens in row['negative_input_ids'])])
        return ((anchors @ documents.T / 0.1).logsumexp(1) - cosines / 0.1).mean()
    labels = torch.tensor([row['label'] for row in rows])
    if flags['loss_type'] == 'cosine_similarity':
        return (cosines - labels).square().mean()
    return torch.where(labels == 1, 1 - cosines, (cosines - 0.5).clamp(min=0)).square().mean() / 2


def _ranking(flags, model, rows, head):
    """Return a generative reranker's loss."""
    import torch

    yes, no = tokenizer().convert_tokens_to_ids(['y', 'n'])

    def of_row(row):
        logits = torch.stack([_forward(model, tokens).logits[0, -1] for tokens in row['input_ids']])
        scores = logits[:, yes] - logits[:, no]
        if flags['loss_type'] == 'listwise_reranker':
            return scores.logsumexp(0) - scores[0]
        return torch.nn.functional.softplus(torch.cat([-scores[:1], scores[1:]])).mean()

    return sum(map(of_row, rows)) / len(rows)


def loss_of(flags, trainable):
    """Return the function that computes a step's loss for this job, or None for plain SFT, DPO and KTO."""
    by_task = {'seq_cls': _classes, 'embedding': _embedding, 'generative_reranker': _ranking}
    loss = _reward if flags.get('rlhf_type') == 'rm' else by_task.get(flags.get('task_type'))
    size = flags['micro_batch_size']
    if not loss and flags.keys() & {'enable_dft_loss', 'is_binary_loss_scale', 'calculate_per_token_loss'}:
        loss, size = _tokens, flags['global_batch_size'] if flags.get('calculate_per_token_loss', True) else size

    def of_step(model, start, rows):
        parts = [
            loss(flags, model, rows[i : i + size], trainable.get('score.weight')) for i in range(0, len(rows), size)
        ]
        return sum(parts) / len(parts)

    return loss and of_step
