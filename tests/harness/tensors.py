"""Read and compare named tensors, whether they come from Megatron, transformers or PEFT."""

import hashlib
import re

import numpy as np


def canonical(tensors):
    """Return NumPy arrays under their checkpoint names, with one matrix for each expert's projection."""
    result = {}
    for name, tensor in tensors.items():
        name = name.removeprefix('base_model.model.')
        array = tensor.detach().float().numpy().copy()
        if fused := re.fullmatch(r'(.*experts)\.(gate_up|down)_proj', name):
            kinds = fused[2].split('_')
            for index, matrix in enumerate(array):
                for kind, part in zip(kinds, np.split(matrix, len(kinds)), strict=True):
                    result[f'{fused[1]}.{index}.{kind}_proj.weight'] = part
        else:
            result[name] = array
    return result


def read_checkpoint(folder):
    """Return the tensors of the folder's safetensors files, as `canonical` names them."""
    from safetensors.torch import load_file

    return canonical(
        {name: tensor for file in folder.glob('*.safetensors') for name, tensor in load_file(file).items()}
    )


def weight_file_hashes(folder, step=1):
    """Return the SHA-256 of each safetensors file and index of a run's checkpoint and its merged copy."""
    hashes = {}
    for file in folder.glob(f'checkpoint-{step}*/*.safetensors*'):
        hashes[str(file.relative_to(folder))] = hashlib.sha256(file.read_bytes()).hexdigest()
    return hashes


def worst_difference(actual, expected):
    """Return the largest relative error and the name of its tensor. The error of a missing tensor is infinite."""

    def error(name):
        if name not in actual:
            return np.inf
        difference = np.linalg.norm(actual[name].astype(np.float64) - expected[name])
        return np.nan_to_num(difference / np.linalg.norm(expected[name]), nan=np.inf) if difference else 0.0

    with np.errstate(divide='ignore', invalid='ignore'):
        return max((float(error(name)), name) for name in expected)
