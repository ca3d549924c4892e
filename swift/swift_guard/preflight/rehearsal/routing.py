"""Make every run of a step send each token to the experts that the reference run chose.

Rounding can flip the choice between two experts whose scores are nearly equal. The gradients then differ by far more
than rounding explains. So the reference run records its routers' inputs and scores, and the other runs replay those
scores. A token is recognised by the router's input, which works under any parallel layout.

The recorded file holds one table. Each of its rows is a router's input for one token, followed by that token's scores.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from swift_guard.upstream import Model, Tensor, Trainer, np, torch


def record(trainer: Trainer, path: Path) -> Callable[[], None]:
    """Start recording the routers of this trainer. Return a function that writes what was recorded to `path`."""
    recorded = []

    def gate_and_record(router: Model, tokens: Tensor) -> Tensor:
        scores = _original_scores(router, tokens)
        rows = torch.cat([tokens.flatten(0, -2), scores.flatten(0, -2)], dim=1)
        recorded.append(rows.detach().float().numpy())
        return scores

    def save() -> None:
        if recorded:
            np.save(path, np.unique(np.concatenate(recorded), axis=0))
        else:  # the model has no experts
            np.save(path, np.zeros((0, 0), np.float32))

    _replace_gating(trainer, gate_and_record)
    return save


def replay(trainer: Trainer, path: Path, tolerance: float) -> None:
    """Make the routers of this trainer return the recorded scores, wherever their own scores are close to those.

    Scores that differ by more than the relative `tolerance` stay as they are. They are wrong, or belong to padding.
    """
    table = torch.from_numpy(np.load(path)).double()  # in fp32, `cdist` cannot tell similar tokens apart

    def gate_as_recorded(router: Model, tokens: Tensor) -> Tensor:
        """Return the scores of the nearest recorded token, if they are close to the router's own scores."""
        scores = _original_scores(router, tokens)
        hidden_size = tokens.shape[-1]
        flat_tokens = tokens.detach().flatten(0, -2).cpu().double()
        nearest_rows = torch.cdist(flat_tokens, table[:, :hidden_size]).argmin(dim=1)
        recorded_scores = table[nearest_rows, hidden_size:].to(scores.dtype).to(scores.device).view_as(scores)

        distance = (recorded_scores - scores.detach()).norm(dim=-1, keepdim=True)
        is_close = distance <= tolerance * recorded_scores.norm(dim=-1, keepdim=True)
        # This sum has the values of the recorded scores, and the gradient of the router's own scores.
        replayed_scores = recorded_scores + (scores - scores.detach())
        return torch.where(is_close, replayed_scores, scores)

    if len(table):
        _replace_gating(trainer, gate_as_recorded)


def _replace_gating(trainer: Trainer, gate: Callable[[Model, Tensor], Tensor]) -> None:
    """Make every router call `gate(router, tokens)` in place of its `gating` method."""
    for model in trainer.unwrapped_models:
        for module in model.modules():
            if hasattr(type(module), 'gating') and hasattr(module, 'routing'):
                module.gating = partial(gate, module)


def _original_scores(router: Model, tokens: Tensor) -> Tensor:
    # The class's method is looked up at each call, because LoRA replaces it for each forward pass.
    return type(router).gating(router, tokens)
