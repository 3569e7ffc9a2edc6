"""Writes a transformers model in the layout and weight formats in which its family is published.

The encoders are written from the formats' definitions, and share nothing with the decoders under test.
"""

import json
import re

import torch
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@torch.no_grad()
def randomise(model, norm_mean=1.0):
    """Fresh norms are constant and fresh biases zero, which hides mistakes. Values become exact in BF16."""
    noise = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and "norm" in name:
            tensor.normal_(norm_mean, 0.3, generator=noise)
        elif name.endswith(("bias", "sinks")):
            tensor.normal_(0, 1.0 if name.endswith("sinks") else 0.1, generator=noise)
        tensor.copy_(tensor.bfloat16())
    return model.eval()


def unfused(model, experts=("gate_proj", "up_proj", "down_proj"), renames=()):
    """The model's tensors, as views, with a matrix for each projection of each expert.

    `renames` are pairs of a regular expression and its replacement, and apply last.
    """
    tensors = {}
    for name, tensor in model.state_dict().items():
        module, _, last = name.removesuffix(".weight").rpartition(".")
        if tensor.dim() == 3 and module.endswith(".experts"):
            parts = experts[:2] if last == "gate_up_proj" else experts[2:]
            for number, expert in enumerate(tensor):
                names = [f"{module}.{number}.{part}.weight" for part in parts]
                tensors |= dict(zip(names, expert.chunk(len(parts)), strict=True))
        elif last == "gate_up_proj":
            tensors[f"{module}.gate_proj.weight"], tensors[f"{module}.up_proj.weight"] = tensor.chunk(2)
        else:
            tensors[name] = tensor
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def quantized(tensors, formats):
    """Encodes the weights whose names match a regular expression of `formats`, in the first such format.

    Each is overwritten by what its encoding stands for, so the model that holds it is the reference.
    """
    stored = {}
    for name, tensor in tensors.items():
        format = next((each for pattern, each in formats.items() if re.search(pattern, name)), None)
        if format is None:
            stored[name] = tensor
            continue
        matrix = tensor.mT if format == "mxfp4_blocks" else tensor
        parts, decoded = ENCODERS[format](matrix)
        matrix.copy_(decoded)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    return stored


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    return folder


def _e2m1(scaled):
    codes = (scaled[..., None] - _E2M1).abs().argmin(-1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), _E2M1[codes]


def _powers_of_two(matrix, largest):
    """Groups of 32 inputs, each with a scale that differs from its neighbours' more than it has to."""
    groups = matrix.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1).clamp_min(1e-9) / largest).log2().ceil()
    exponents += torch.arange(exponents.numel()).view(exponents.shape) % 3 == 0
    return groups, exponents.exp2()[..., None], (exponents + 127).to(torch.uint8)


def _fp8(matrix):
    tiles = [band.split(128, 1) for band in matrix.split(128)]
    scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
    spread = torch.kron(scales, torch.ones(128, 128))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / spread).to(E4M3)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread


def _mxfp8(matrix):
    groups, scales, exponents = _powers_of_two(matrix, 448)
    codes = (groups / scales).to(E4M3)
    return {"": codes.flatten(-2), "_scale_inv": exponents}, (codes.float() * scales).flatten(-2)


def _mxfp4_blocks(matrix):
    groups, scales, exponents = _powers_of_two(matrix, 6)
    packed, values = _e2m1(groups / scales)
    return {"_blocks": packed, "_scales": exponents}, (values * scales).flatten(-2)


def _mxfp4(matrix):
    parts, decoded = _mxfp4_blocks(matrix)
    return {"_packed": parts["_blocks"].flatten(-2), "_scale": parts["_scales"]}, decoded


def _nvfp4(matrix):
    groups, whole = matrix.unflatten(-1, (-1, 16)), matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / (6 * whole)).to(E4M3)
    unit = scales.float()[..., None] * whole
    packed, values = _e2m1(groups / unit)
    return {"": packed.flatten(-2), "_scale": scales, "_scale_2": whole}, (values * unit).flatten(-2)


# Each gives its tensors by what follows `weight` in their names. `mxfp4_blocks` is gpt-oss's naming.
ENCODERS = {"fp8": _fp8, "mxfp8": _mxfp8, "mxfp4": _mxfp4, "mxfp4_blocks": _mxfp4_blocks, "nvfp4": _nvfp4}
