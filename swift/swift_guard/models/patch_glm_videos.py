"""glm-videos: find the frames of a video in a GLM-4.5V or GLM-4.6V sample.

Upstream: GLM writes a video's frames with the image token, between `<|begin_of_video|>` and `<|end_of_video|>`. The
template's `_get_position_ids` and mcore-bridge's `_hf_get_inputs_embeds` both look for the video token, which is no
longer in the sample. The bridge also gives the vision tower a video as a whole, and that tower takes single frames.

Problem: the frames are taken for images, and the job crashes while it collates the micro-batch or embeds it.

Fix: show both functions the video token at the frames' positions, and give the tower each frame as an image, as
transformers does. The language model gets the tokens as they were.
"""

from typing import Any

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Batch, Model, Original, T, Template, Tensor

PATCH = Patch(
    group='crashes',
    fault='GLM-4.5V and GLM-4.6V crash on any video, because its frames are taken for images.',
    retire_when="ms-swift and mcore-bridge recognise GLM's frames by the tokens around them.",
    swaps={'swift.template:Template': 'create_mm_token_type_ids?'},
    needs={
        'swift.template:Template': 'use_megatron config',
        'mcore_bridge.model.mm_gpts.utils:HuggingFaceVit': 'hf_config',
    },
)


@PATCH.wraps('swift.template.templates.glm:GLM4vPackingTemplateMixin._get_position_ids')
def give_frames_video_positions(original: Original[T], self: Template, inputs: Batch) -> T:
    """Compute the positions from token types in which a video's frames are of the type video."""
    # A release of ms-swift without this method leaves it to transformers to find the frames.
    find_types = getattr(self, 'create_mm_token_type_ids', None)
    if not self.use_megatron or find_types is None or inputs.get('video_grid_thw') is None:
        return original(self, inputs)

    def find_types_with_frames(input_ids: Tensor) -> object:
        return find_types(_with_video_tokens(input_ids, self.config))

    with swapped(self, create_mm_token_type_ids=find_types_with_frames):
        return original(self, inputs)


@PATCH.wraps('mcore_bridge.model.mm_gpts.utils:HuggingFaceVit._hf_get_inputs_embeds')
def embed_frames_as_video(
    original: Original[T], inputs_embeds: Tensor, inputs: Batch, visual: Model, hf_config: Any
) -> T:
    """Put a video's features at its frames. Other models than GLM use this function too, and are left alone."""
    has_video = inputs.get('pixel_values_videos') is not None
    if has_video and hf_config.model_type.startswith('glm') and inputs.get('mm_token_type_ids') is None:
        inputs = dict(inputs)
        inputs['input_ids'] = _with_video_tokens(inputs['input_ids'], hf_config)
        inputs['video_grid_thw'] = _grid_of_each_frame(inputs['video_grid_thw'])
    return original(inputs_embeds, inputs, visual, hf_config)


def _grid_of_each_frame(video_grids: Tensor) -> Tensor:
    """Turn each video's row of (frames, height, width) into one row of (1, height, width) per frame."""
    frame_grids = video_grids.repeat_interleave(video_grids[:, 0], dim=0)
    frame_grids[:, 0] = 1
    return frame_grids


def _with_video_tokens(input_ids: Tensor, config: Any) -> Tensor:
    """Return the tokens, with the video token in place of each image token that is within a video."""
    videos_begun = (input_ids == config.video_start_token_id).cumsum(-1)
    videos_ended = (input_ids == config.video_end_token_id).cumsum(-1)
    is_frame = (input_ids == config.image_token_id) & (videos_begun > videos_ended)
    return input_ids.masked_fill(is_frame, config.video_token_id)
