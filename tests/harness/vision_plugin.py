"""For --external_plugins: upstream's template fixes the vision token ids far beyond the tiny vocabulary."""

from swift.template.templates.qwen import Qwen3_5Template

from tests.harness.tiny_models import TOKEN_IDS

Qwen3_5Template.image_token_id = TOKEN_IDS['<|image_pad|>']
Qwen3_5Template.video_token_id = TOKEN_IDS['<|video_pad|>']
