"""The extension's optimizer kernels. Each takes a chunk size, an overflow flag and lists of tensors."""

import torch


@torch.no_grad()
def _adam(master, gradient, first, second, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    """Update the moments in place, and return the new fp32 weight."""
    gradient = gradient.float() if decoupled else gradient.float() + decay * master
    mean, square = first.float().lerp(gradient, 1 - beta1), second.float().lerp(gradient.square(), 1 - beta2)
    first.copy_(mean)
    second.copy_(square)
    if corrected:
        mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
    return master - lr * (mean / (square.sqrt() + eps) + (decay * master if decoupled else 0))


def multi_tensor_adam(chunk, overflow, lists, *options):
    for gradient, weight, first, second, *master in zip(*lists, strict=True):
        updated = _adam((*master, weight)[0].float(), gradient, first, second, *options)
        for each in (weight, *master):
            each.data.copy_(updated)


def multi_tensor_adam_param_remainder(chunk, overflow, lists, *options):
    """Run Adam on master weights that are stored as two 16-bit halves.

    The high half is the bf16 weight, which was rounded up wherever the low half is negative.
    """
    for gradient, weight, first, second, low in zip(*lists, strict=True):
        high = weight.view(torch.int16) - (low < 0).short()
        master = torch.stack([low, high], dim=-1).view(torch.float32)[..., 0]
        new_low, high = _adam(master, gradient, first, second, *options)[..., None].view(torch.int16).unbind(-1)
        low.copy_(new_low)
        weight.view(torch.int16).copy_(high + (new_low < 0).short())


def multi_tensor_l2norm(chunk, overflow, lists, per_tensor=False):
    norms = torch.stack([tensor.double().norm() for tensor in lists[0]])
    return norms.norm()[None].float(), norms.float()


def multi_tensor_scale(chunk, overflow, lists, scale):
    for source, destination in zip(*lists, strict=True):
        destination.data.copy_(source * scale)


multi_tensor_scale_tensor = multi_tensor_scale
