"""missing-head: give the output layer its values if the checkpoint has no lm_head.

Upstream: mcore-bridge reads `tie_word_embeddings` from the language model's config. If that is false and the checkpoint
has no lm_head, `GPTBridge._convert_post_process` leaves the output layer as it was allocated.

Problem: in a multimodal model, transformers reads that key from the outer config, where InternVL's default is true. It
then saves no lm_head. Megatron trains such a checkpoint with an output layer of uninitialised memory, so the first loss
is NaN or meaningless.

Fix: if transformers would use the embedding as lm_head, load the embedding into the output layer. The two weights are
then trained and saved separately, and transformers loads both. If no config ties them, only warn.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.log import warn_once
from swift_guard.models import described
from swift_guard.models.evidence import heads, jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import BRIDGE, Config, Json, Model, Original

PATCH = Patch(
    group='results',
    fault='If only the outer config of a multimodal model has `tie_word_embeddings`, and the checkpoint has no '
    'lm_head, the output layer is trained from uninitialised memory.',
    retire_when='mcore-bridge ties the output layer as transformers does, or refuses a checkpoint without lm_head.',
    changes_numbers='An output layer that the checkpoint ties to the embedding starts as a copy of the embedding.',
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_convert_post_process'},
    needs={BRIDGE: 'config hf_embed_key hf_lm_head_key _peft_format'},
)


@PATCH.wraps(f'{BRIDGE}._convert_post_process')
def load_embedding_as_head(
    original: Original[Json], self: Any, mg_model: Model, hf_state_dict: Json, hf_prefix: str, to_mcore: bool
) -> Json:
    head_name = hf_prefix + self.hf_lm_head_key
    embedding_name = hf_prefix + self.hf_embed_key
    is_complete_model = to_mcore and not self._peft_format and embedding_name in hf_state_dict
    if not is_complete_model or head_name in hf_state_dict or not _has_own_head(self.config):
        return original(self, mg_model, hf_state_dict, hf_prefix, to_mcore)

    if _is_tied_in_transformers(self.config):
        hf_state_dict = {**hf_state_dict, head_name: hf_state_dict[embedding_name]}
        warn_once(
            f"The checkpoint has no {head_name}, because its config has tie_word_embeddings=true. Its language model's "
            'config has false, so the output layer starts as a copy of the embedding, and is trained separately. To '
            'train them as one weight, set the key to true in text_config too.'
        )
    else:
        warn_once(
            f'The checkpoint has no {head_name}, and its config has tie_word_embeddings=false, so the output layer is '
            'not loaded. If the model uses its embedding as the output layer, set that key to true in config.json.'
        )
    return original(self, mg_model, hf_state_dict, hf_prefix, to_mcore)


def _has_own_head(config: Config) -> bool:
    return config.untie_embeddings_and_output_weights and config.task_type in described.TASKS_WITH_LM_HEAD


def _is_tied_in_transformers(config: Config) -> bool:
    outer = getattr(config.hf_config, 'thinker_config', config.hf_config)
    return bool(getattr(outer, 'tie_word_embeddings', False))


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A multimodal checkpoint without `lm_head`, with `tie_word_embeddings` true in its outer config and '
        "false in `text_config`. InternVL's outer default is true",
        consequence='The output layer is not loaded, so the loss is NaN or meaningless from the first step.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's output layer",
    )
)
def tied_head_not_loaded(job: JobFacts) -> jobs.Answer:
    return heads.tied_only_in_transformers(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A checkpoint without `lm_head`, whose config has `tie_word_embeddings: false`',
        consequence='The output layer is not loaded, so the loss is NaN or meaningless from the first step.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Train again from a checkpoint that has `lm_head`. If the model uses its embedding as the output '
        'layer, set `tie_word_embeddings` to true in `config.json` instead.',
        corrects=None,
    )
)
def untied_head_not_loaded(job: JobFacts) -> str | None:
    return heads.never_loaded(job)
