"""For --external_plugins: upstream's template fixes the vision token ids far beyond the tiny vocabulary."""

import sys
from pathlib import Path

from swift.template.templates.qwen import Qwen3_5Template

# Upstream has put this folder on the path, where our datasets.py would hide the library from a spawned worker.
sys.path.remove(str(Path(__file__).parent))
sys.path.append(str(Path(__file__).parents[2]))

from tests.harness.tiny_models import TOKEN_IDS

Qwen3_5Template.image_token_id = TOKEN_IDS['<|image_pad|>']
Qwen3_5Template.video_token_id = TOKEN_IDS['<|video_pad|>']
