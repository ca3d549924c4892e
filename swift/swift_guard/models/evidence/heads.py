"""Tell whether unpatched ms-swift ties, loads and saves the output layer as transformers does."""

import math
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.models import described
from swift_guard.models.evidence import jobs
from swift_guard.patching import Versions
from swift_guard.patching.wrong_results import Possibly

# These releases prefer the outer config's `tie_word_embeddings`. Earlier and later ones prefer that of text_config.
_PREFERS_OUTER_CONFIG = Versions('mcore-bridge', '1.4', '1.6')
# transformers' classes for these models copy a true value from text_config to the outer config.
_COPIES_TIE_OUTWARDS = {'glm4v', 'glm4v_moe', 'qwen2_5_vl', 'qwen2_vl'}
# A model that guesses has a loss of log(vocabulary size). A pre-trained model starts far below this share of that.
_SHARE_OF_GUESSING_LOSS = 0.95


class _Ties(NamedTuple):
    """The value of `tie_word_embeddings` in the two places where a multimodal config can have it."""

    in_transformers: bool
    in_text_config: bool


def _ties(job: JobFacts) -> _Ties | None:
    """Return both values, or None for a job without lm_head or a model with only one such key."""
    if not has_lm_head(job) or not jobs.has_model(job, *described.TIED_BY_OUTER_CONFIG):
        return None
    config = job.model.config
    family = job.model.family
    stated_outside = config.get('thinker_config', config).get('tie_word_embeddings')
    in_text_config = job.model.text_config.get('tie_word_embeddings')
    if in_text_config is None:
        in_text_config = stated_outside

    in_transformers = bool(stated_outside)
    if stated_outside is None and family == 'internvl':
        in_transformers = True
    if in_text_config and family in _COPIES_TIE_OUTWARDS:
        in_transformers = True
    return _Ties(in_transformers, bool(in_text_config))


def has_lm_head(job: JobFacts) -> bool:
    """Return whether the job's task uses the model's own output layer."""
    return job['task_type'] in (None, *described.TASKS_WITH_LM_HEAD) and job['rlhf_type'] != 'rm'


def _is_tied_upstream(job: JobFacts, ties: _Ties) -> bool:
    if ties.in_transformers != ties.in_text_config and job.releases.within(_PREFERS_OUTER_CONFIG):
        return ties.in_transformers
    return ties.in_text_config


def _has_head(folder: SavedFolder) -> bool:
    return any(name.endswith('lm_head.weight') for name in folder.tensor_names)


def replaced_by_embedding(job: JobFacts) -> str | None:
    """Return the evidence that the job ties the output layer, although the base model has one of its own."""
    ties = _ties(job)
    if ties is None or ties.in_transformers:
        return None
    base = jobs.base_weights(job)
    if base and not _has_head(base):
        return None

    saved = job.outputs.model
    if saved and not job.had_on('config-keys'):
        # transformers 4 leaves a true value out of the configs that it saves, so a missing key proves nothing.
        if not _has_head(saved) and (base or ties.in_text_config):
            return f'{saved.path.name} has no lm_head.weight, although transformers does not tie it to the embedding.'
        if not job['save_missing_weights']:
            return None

    # Every config that transformers has saved has this value, so only the base model's own config counts.
    if job.model.base and ties.in_text_config and _is_tied_upstream(job, ties):
        return "The base model's config.json has tie_word_embeddings=true only in text_config."
    return None


def tied_only_in_megatron(job: JobFacts) -> str | None:
    """Return the evidence that the job ties the output layer of a base model that has lost its own."""
    ties = _ties(job)
    if ties is None or ties.in_transformers or not ties.in_text_config:
        return None
    saved = job.outputs.model
    if saved and job.had_on('config-keys') and not _has_head(saved):
        return f'{saved.path.name} has no lm_head.weight, and its config ties that weight only in text_config.'
    base = jobs.base_weights(job)
    if base and not _has_head(base) and _is_tied_upstream(job, ties):
        return 'The base model has no lm_head.weight, and its config ties that weight only in text_config.'
    return None


def tied_only_in_transformers(job: JobFacts) -> jobs.Answer:
    """Return the evidence that the job loads no output layer, because only transformers ties it."""
    ties = _ties(job)
    if ties is None or not ties.in_transformers or ties.in_text_config:
        return None
    configs = 'tie_word_embeddings is true in the outer config and false in text_config.'
    bad_loss = _loss_of_a_random_head(job)

    base = jobs.base_weights(job)
    if base:
        if _has_head(base) or _is_tied_upstream(job, ties):
            return None
        evidence = f'The base model has no lm_head.weight, and {configs} {bad_loss}'
        return jobs.after_loading(job, 'missing-head', evidence.strip())

    if bad_loss:
        return f"{bad_loss} The model's {configs}"
    if job.outputs.first_steps or job['mcore_model'] or _is_tied_upstream(job, ties):
        return None
    return Possibly(f"The model's {configs} This applies if the base model has no lm_head.weight.")


def never_loaded(job: JobFacts) -> str | None:
    """Return the evidence that the job loads no output layer, because the base model lacks one that nothing ties."""
    if not has_lm_head(job) or not jobs.has_model(job, *described.COMPARED_FAMILIES) or job['mcore_model']:
        return None
    base = jobs.base_weights(job)
    if base is None or job.model.value('tie_word_embeddings') is not False:
        return None
    ties = _ties(job)
    if (ties and ties.in_transformers) or _has_head(base):
        return None
    # Without an embedding, the folder holds only a part of a model, or a model whose names are not known here.
    if not any(name.endswith('embed_tokens.weight') for name in base.tensor_names):
        return None
    return f'The base model has tie_word_embeddings=false and no lm_head.weight. {_loss_of_a_random_head(job)}'.strip()


def _loss_of_a_random_head(job: JobFacts) -> str:
    """Return a sentence if the first logged loss is no better than guessing, and otherwise an empty text."""
    vocabulary_size = job.model.value('vocab_size')
    if job['rlhf_type'] or job.had_on('missing-head') or not job.outputs.first_steps or not vocabulary_size:
        return ''
    first = job.outputs.first_steps[0]
    if 'loss' not in first.line:
        return ''
    loss = first.number('loss')
    if loss is None:
        return 'The first logged loss is not a number.'
    if loss >= _SHARE_OF_GUESSING_LOSS * math.log(vocabulary_size):
        return f'The first logged loss is {loss:.4g}, which is no better than guessing.'
    return ''
