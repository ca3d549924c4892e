"""Run an example on CPU ranks. Then ask the model a question before and after training, in plain transformers."""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from scripts import model_source

ROOT = Path(__file__).parents[1]
QUESTIONS = {'sft': 'What is swift-guard?', 'dpo': 'What is the capital of Japan?'}
# A generated model has one token per byte and starts from random weights, so it needs longer rows and more training.
FOR_A_GENERATED_MODEL = {
    'sft': ['--max_length', '512', '--train_iters', '80', '--lr', '5e-3', '--logging_steps', '10'],
    'dpo': ['--max_length', '512', '--train_iters', '80', '--lr', '2e-3', '--logging_steps', '10'],
}
# The line that upstream logs for a step.
STEP = re.compile(r"\{'loss': ([\d.e+-]+).*'iteration': '(\d+/\d+)'.*'elapsed_time': '([^']+)'")


def show_if_important(line: str) -> None:
    """Print a step in short form, and swift-guard's own log lines as they are."""
    step = STEP.search(line)
    if step:
        loss, iteration, elapsed_time = step.groups()
        print(f'  step {iteration:>5}  loss {float(loss):.4f}  {elapsed_time}', flush=True)
    elif ':swift-guard]' in line:
        print(line, end='', flush=True)


def train(method: str, model: model_source.Model, output_dir: Path) -> None:
    """Run the example script and show its steps. Upstream's several hundred other lines go only to a file."""
    log_path = output_dir / 'console.log'
    script = ROOT / f'examples/cpu_{method}.sh'
    print(f'Running {script.relative_to(ROOT)}. Its full output goes to {log_path}', flush=True)
    command = ['bash', str(script), '--output_dir', str(output_dir), '--add_version', 'false']
    command += ['--model', str(model.folder), '--model_type', model.flags['model_type']]
    if model.generated:
        command += FOR_A_GENERATED_MODEL[method]
    with (
        log_path.open('w') as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job,
    ):
        for line in job.stdout or ():
            log.write(line)
            show_if_important(line)
    if job.returncode:
        print(*log_path.read_text().splitlines()[-60:], sep='\n')
        sys.exit(f'Training failed with exit code {job.returncode}. The full output is in {log_path}')


def answer(folder: str, system: str, question: str) -> str:
    """Return the model's greedy response to the question, on one line."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype='float32')
    messages = [{'role': 'system', 'content': system}, {'role': 'user', 'content': question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors='pt', return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt['input_ids'].shape[1] :]
    return ' '.join(tokenizer.decode(tokens, skip_special_tokens=True).split())


def main() -> None:
    """Find a model, train it, and print its two responses."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('method', choices=QUESTIONS, help='the training method')
    parser.add_argument(
        '--output', type=Path, default=ROOT / 'output', help='the folder in which the run gets its own folder'
    )
    options = parser.parse_args()
    method = options.method
    output_dir = options.output / time.strftime(f'demo-{method}-%Y%m%d-%H%M%S')
    model = model_source.find(output_dir)
    output_dir.mkdir(parents=True, exist_ok=True)
    train(method, model, output_dir)

    flags = json.loads((output_dir / 'args.json').read_text())
    checkpoint = output_dir / f'checkpoint-{flags["train_iters"]}'
    print(f'\nSaved {checkpoint}\n\nQuestion: {QUESTIONS[method]}')
    print(f'Before:   {answer(flags["model_dir"], flags["system"], QUESTIONS[method])}')
    print(f'After:    {answer(str(checkpoint), flags["system"], QUESTIONS[method])}')


if __name__ == '__main__':
    main()
