"""Make every run of a step send each token to the experts that the reference chose.

Rounding flips the choice between two experts that are nearly tied, and then gradients differ far more than rounding
explains. A token is recognised by the router's input, so this works under any layout.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from swift_guard.upstream import Model, Tensor, Trainer, np, torch


def _wrap_routers(trainer: Trainer, wrapper: Callable[..., Tensor]) -> None:
    for module in (each for model in trainer.unwrapped_models for each in model.modules()):
        if hasattr(type(module), 'gating') and hasattr(module, 'routing'):
            module.gating = partial(wrapper, module)


def _scores(router: Model, tokens: Tensor) -> Tensor:
    return type(router).gating(router, tokens)  # looked up late, as LoRA replaces it for each forward pass


def record(trainer: Trainer, path: Path) -> Callable[[], None]:
    """The function returned writes the file."""
    seen = []

    def remember(router: Model, tokens: Tensor) -> Tensor:
        scores = _scores(router, tokens)
        seen.append(torch.cat([tokens.flatten(0, -2), scores.flatten(0, -2)], dim=1).detach().float().numpy())
        return scores

    _wrap_routers(trainer, remember)
    return lambda: np.save(path, np.unique(np.concatenate(seen), axis=0) if seen else np.zeros((0, 0), np.float32))


def replay(trainer: Trainer, path: Path, within: float) -> None:
    """Scores that are further than `within` from the reference's are wrong, or padding, and stay as they are."""
    table = torch.from_numpy(np.load(path)).double()  # in fp32, cdist cannot tell close tokens apart

    def repeat(router: Model, tokens: Tensor) -> Tensor:
        scores, width = _scores(router, tokens), tokens.shape[-1]
        nearest = torch.cdist(tokens.detach().flatten(0, -2).cpu().double(), table[:, :width]).argmin(dim=1)
        wanted = table[nearest, width:].to(scores.dtype).to(scores.device).view_as(scores)
        is_near = (wanted - scores.detach()).norm(dim=-1, keepdim=True) <= within * wanted.norm(dim=-1, keepdim=True)
        return torch.where(is_near, wanted + (scores - scores.detach()), scores)

    if len(table):
        _wrap_routers(trainer, repeat)
