"""Runs the few PTX instructions that our kernels inline, on numpy arrays, as the PTX manual defines them."""

import re

import numpy as np
import torch

NO_DATA = ("griddepcontrol", "bar.", "exit", "prefetch", ".reg")


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if int(table) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(a, b, picks):
    both = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32)
    picked = [both >> (8 * (picks >> 4 * place & 7)).astype(np.uint64) & np.uint64(255) for place in range(4)]
    return sum(byte << np.uint64(8 * place) for place, byte in enumerate(picked)).astype(np.uint32)


def _mul_f16x2(a, b):
    a, b = (np.ascontiguousarray(side).view(np.float16) for side in np.broadcast_arrays(a, b))
    with np.errstate(all="ignore"):
        return (a * b).view(np.uint32)


def _fma_bf16x2(*words):
    words = np.broadcast_arrays(*words)
    a, b, c = (
        torch.from_numpy(np.array(each).reshape(-1).view(np.int16)).view(torch.bfloat16).float()
        for each in words
    )
    return (a * b + c).bfloat16().view(torch.int16).numpy().view(np.uint32).reshape(words[0].shape)


def _cvt_e4m3x2(a):
    as_bytes = torch.from_numpy(np.ascontiguousarray(a.astype(np.uint16)).view(np.uint8))
    return as_bytes.view(torch.float8_e4m3fn).half().numpy().view(np.uint32)


OPERATIONS = {
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "and.b32": np.bitwise_and,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "mul.f16x2": _mul_f16x2,
    "fma.rn.bf16x2": _fma_bf16x2,
    "cvt.rn.f16x2.e4m3x2": _cvt_e4m3x2,
}


def run(source, inputs, num_outputs):
    """The outputs as uint32 arrays, or None if the code only orders threads or kernels."""
    registers = {f"${num_outputs + place}": value.astype(np.uint32) for place, value in enumerate(inputs)}
    for line in source.strip().removeprefix("{").removesuffix("}").split(";"):
        if not line.strip() or line.strip().startswith(NO_DATA):
            continue
        name, *operands = re.findall(r"[\w.$]+", line)
        if line.endswith("}"):  # a `mov` that packs two halves
            word, low, high = operands
            registers[word] = registers[low] & 0xFFFF | registers[high] << 16
        elif name == "mov.b32":
            low, high, word = operands
            registers[low], registers[high] = registers[word] & 0xFFFF, registers[word] >> 16
        else:
            values = [
                registers[text] if text in registers else np.uint32(int(text, 0)) for text in operands[1:]
            ]
            registers[operands[0]] = OPERATIONS[name](*values)
    return [registers[f"${place}"] for place in range(num_outputs)] if "$0" in registers else None
