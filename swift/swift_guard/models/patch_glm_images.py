"""glm-images: train GLM-4.5V and GLM-4.6V on images with a transformers whose processor returns token types.

Upstream: `GLM4_5VTemplate._encode` calls the processor on the media placeholders alone, and copies the processor's
other outputs into the encoded sample. In newer releases of transformers, those include `mm_token_type_ids`.

Problem: these token types describe the placeholders, and not the sample's tokens. Every sample with an image then
crashes the job, in the collator or with "mm_token_type_ids must match input_ids for vision embedding".

Fix: remove them from the sample. The template and the model both find the media by the token ids, as they do with an
older transformers.
"""

from swift_guard.patching import Patch
from swift_guard.upstream import Original, Row, Template

PATCH = Patch(
    group='crashes',
    fault='With a recent transformers, GLM-4.5V and GLM-4.6V crash on any image: "mm_token_type_ids must match '
    'input_ids for vision embedding", or a TypeError in the collator.',
    retire_when="ms-swift's template does not keep the token types of the placeholders.",
    needs={'swift.template:Template': 'use_megatron'},
)


@PATCH.wraps('swift.template.templates.glm:GLM4_5VTemplate._encode')
def drop_token_types_of_placeholders(original: Original[Row], self: Template, *args: object, **kwargs: object) -> Row:
    encoded = original(self, *args, **kwargs)
    token_types = encoded.get('mm_token_type_ids')
    if self.use_megatron and token_types is not None and token_types.numel() != len(encoded['input_ids']):
        del encoded['mm_token_type_ids']
    return encoded
