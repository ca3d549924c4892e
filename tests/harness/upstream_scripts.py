"""The Megatron jobs in the example scripts of an ms-swift checkout. The scripts are read as text, and never run."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.harness import datasets, methods, real_sizes
from tests.harness.architectures import WITH_IMAGES

_TRAINS = re.compile(r'^[^#\n]*\bmegatron +(sft|pt|rlhf)\b', re.MULTILINE)
_ASSIGNS = re.compile(r'([A-Za-z_]\w*)=(.*)', re.DOTALL)
_VARIABLE = re.compile(r'\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})')
_OF_THEIR_MACHINE = re.compile(r'MASTER_\w+|NODE_RANK|\w*PATH|\w+_IFNAME|SCRIPT_DIR')
_OF_A_SCHEDULER = {'WORLD_SIZE': '2', 'RANK': '0'}


@dataclass
class Script:
    """The training command of one script."""

    variables: dict
    words: list  # the words after `megatron`

    def flag(self, name):
        """Return a flag's value from the command line or from the command's YAML file, or None."""
        given = [value for flag, value in zip(self.words, self.words[1:], strict=False) if flag == f'--{name}']
        if not given and self.words[1].endswith('.yaml'):
            import yaml

            return yaml.safe_load(Path(self.words[1]).read_text()).get(name)
        return given[-1] if given else None

    @property
    def model_name(self):
        """The matching key of real_sizes.MODELS. Embedding models and rerankers have the sizes of their base model."""
        name = re.sub('Embedding-|Reranker-', '', Path(self.flag('model') or '').name)
        return max((each for each in real_sizes.MODELS if name.startswith(each)), key=len, default=None)

    def rows(self, folder):
        """Return generated rows of the kind that the script's method needs."""
        if self.flag('rlhf_type') in ('dpo', 'rm'):
            return datasets.preference_rows(64)
        by_task = {'seq_cls': 'classes', 'embedding': 'infonce', 'generative_reranker': 'pointwise_reranker'}
        method = 'pt' if self.words[0] == 'pt' else by_task.get(self.flag('task_type'))
        has_images = real_sizes.MODELS[self.model_name][0] in WITH_IMAGES and not method
        rows = datasets.image_rows(64, folder) if has_images else datasets.chat_rows(64)
        if method == 'classes' or self.flag('rlhf_type') == 'kto':
            label = {'regression': float, 'multi_label_classification': lambda bit: [bit]}.get(
                self.flag('problem_type')
            )
            label = label or (int if method else bool)
            return [
                {'messages': row['messages'][: 1 if method else 2], 'label': label(i % 2)} for i, row in enumerate(rows)
            ]
        return [methods.METHODS[method][1](row, index) for index, row in enumerate(rows)] if method else rows


def _commands(text):
    """Yield each command of a shell script as a list of words."""
    text = re.sub(r'^\s*#.*$', '', text, flags=re.MULTILINE).replace('\\\n', ' ')
    lexer = shlex.shlex(text, posix=True, punctuation_chars='\n;&|')
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = ' \t', True, ''
    command = []
    for word in (*lexer, '\n'):
        if word.strip('\n;&|') or not word:
            command.append(word)
        else:
            yield command
            command = []


def read(path, checkout):
    """Return the script's first training command. Its paths are relative to the checkout, and are made absolute."""
    variables = {}

    def expanded(word):
        known = {**_OF_A_SCHEDULER, **variables, 'SCRIPT_DIR': str(path.parent)}
        word = _VARIABLE.sub(lambda match: known.get(match[1] or match[2]) or match[3] or '', word)
        return str(checkout / word) if word.startswith('examples/') else word

    for command in _commands(path.read_text()):
        for index, word in enumerate(command):
            if word == 'megatron' and command[index + 1] in ('sft', 'pt', 'rlhf'):
                variables.setdefault('NPROC_PER_NODE', '8' if 'NNODES' in variables else '1')
                own = {name: value for name, value in variables.items() if not _OF_THEIR_MACHINE.fullmatch(name)}
                return Script(own, [expanded(each) for each in command[index + 1 :]])
            if assigned := _ASSIGNS.fullmatch(word):
                variables[assigned[1]] = expanded(assigned[2])
    raise LookupError(f'{path} has no training command.')


def find(checkout):
    """Return the checkout's example scripts that train with `megatron`."""
    return sorted(path for path in checkout.glob('examples/**/*.sh') if _TRAINS.search(path.read_text()))
