"""Tiny jobs for the tests of MoE routers, and the gradient of a job's first step."""

from tests.harness import tiny_models
from tests.harness.ranks import in_process
from tests.harness.tensors import read_checkpoint

# With an epsilon far above the gradient, one step of Adam subtracts lr / eps times the gradient. That factor is large,
# so that a small gradient is not lost when the weights are rounded.
ONE_PLAIN_STEP = {'train_iters': 1, 'lr': 1e14, 'adam_eps': 1e11, 'clip_grad': 0, 'weight_decay': 0}
BIAS = 'model.layers.{}.mlp.gate.e_score_correction_bias'


def gradients(flags, run):
    """Return the gradient of each tensor, for a run with ONE_PLAIN_STEP."""
    changes = in_process(_subtract_checkpoints, flags['model'], run.checkpoint(1))
    return {name: change * (flags['adam_eps'] / flags['lr']) for name, change in changes.items()}


def _subtract_checkpoints(start, end):
    before = read_checkpoint(start)
    return {name: before[name] - tensor for name, tensor in read_checkpoint(end).items()}


def model_with_router_biases(folder):
    """Save a GLM-4.5 of two MoE layers, and return the flags that name it."""
    in_process(_build_glm, folder)
    return {'model': folder, 'model_type': 'glm4_moe', 'template': 'chatml'}


def _build_glm(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {**tiny_models.TEXT_MODELS['qwen3'], 'num_hidden_layers': 2, 'first_k_dense_replace': 0}
    experts = {'n_routed_experts': 8, 'num_experts_per_tok': 2, 'moe_intermediate_size': 16}
    config = transformers.AutoConfig.for_model('glm4_moe', **sizes, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for layer in model.model.layers:
        # Published models have biases that are large and close together, which bf16 cannot tell apart.
        layer.mlp.gate.e_score_correction_bias.normal_(4, 0.02)
    model.save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)


def bias_changes(flags, run):
    """Return, for each layer of `model_with_router_biases`, the largest change of its bias in the first step."""
    changes = in_process(_subtract_checkpoints, flags['model'], run.checkpoint(1))
    return [float(abs(changes[BIAS.format(layer)]).max()) for layer in range(2)]
