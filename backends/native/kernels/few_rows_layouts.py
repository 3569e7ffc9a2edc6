"""Where `few_rows` keeps a tile [warp, token, word]: in shared memory, and in registers.

In an `mma` operand, lane 4g + c holds row g of every 8 and, along the summed axis, places 2c and
2c + 1 of every 8. So for keys, g picks the token and c a run of words. For values, c picks two tokens
and g a run of words. A layout lists, for each bit of a register, lane or warp number, the step it makes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARP, TOKEN, WORD = 0, 1, 2


@gluon.constexpr_function
def run_length(words, for_values):
    """How many adjacent words a lane reads at once."""
    return min(4, words // (8 if for_values else 4))


@gluon.constexpr_function
def _steps(axis, first, end, per_column=1):
    """Steps along an axis that double from `first` up to half of `end`."""
    sizes = [first << bit for bit in range((end // first).bit_length() - 1)]
    return [[size // per_column if axis == other else 0 for other in range(3)] for size in sizes]


@gluon.constexpr_function
def _operand_steps(tokens, words, for_values, per_column):
    """Those of registers, and of lanes."""
    run = run_length(words, for_values)
    registers = _steps(WORD, 1, run, per_column)
    if for_values:
        lanes = _steps(TOKEN, 2, 8) + _steps(WORD, run, 8 * run, per_column)
        registers += _steps(WORD, 8 * run, words, per_column) + _steps(TOKEN, 1, 2)
    else:
        lanes = _steps(WORD, run, 4 * run, per_column) + _steps(TOKEN, 1, 8)
        registers += _steps(WORD, 4 * run, words, per_column)
    return [step for step in registers + _steps(TOKEN, 8, tokens) if any(step)], lanes


@gluon.constexpr_function
def operand_layout(warps, tokens, words, for_values, per_column=1):
    """The words that each thread unpacks or, with two words `per_column`, their NVFP4 block scales."""
    registers, lanes = _operand_steps(tokens, words, for_values, per_column)
    shape = [warps, tokens, words // per_column]
    return gl.DistributedLinearLayout(registers, lanes, _steps(WARP, 1, warps), [], shape)


@gluon.constexpr_function
def shared_layout(warps, tokens, words, for_values):
    """Row-major, except that tokens which are read together are moved onto different banks."""
    steps = _steps(WORD, 1, words) + _steps(TOKEN, 1, tokens) + _steps(WARP, 1, warps)
    for token, bank_bit in ({2: 4, 4: 3} if for_values else {1: 4}).items():
        if token * words >= 32:
            moved = steps.index([0, token, 0])
            steps[moved] = [ours ^ other for ours, other in zip(steps[moved], steps[bank_bit], strict=True)]
    return gl.SharedLinearLayout(steps)


@gluon.constexpr_function
def _in_runs(steps, tokens):
    """The same steps in a tile [run, token, word] whose tokens lie in four runs."""
    return [[*divmod(token, tokens // 4), word] for _, token, word in steps]


@gluon.constexpr_function
def quarters_layout(tokens, words, for_values):
    """As `operand_layout`, where each of four warps takes a quarter of the words of all four runs."""
    registers, lanes = _operand_steps(tokens, words // 4, for_values, 1)
    bases = [_in_runs(steps, tokens) for steps in (registers, lanes, _steps(WORD, words // 4, words))]
    return gl.DistributedLinearLayout(*bases, [], [4, tokens // 4, words])


@gluon.constexpr_function
def quarters_shared_layout(tokens, words):
    """As `shared_layout`, for `quarters_layout`. The same words may be read as keys and as values."""
    moves = {16: {2: 4, 4: 8}, 32: {1: 8, 2: 16}}.get(words, {1: 16, 2: 16, 4: 8})
    moved = [[0, token, moves.get(token, 0)] for _, token, _ in _steps(TOKEN, 1, tokens)]
    return gl.SharedLinearLayout(_in_runs(_steps(WORD, 1, words) + moved, tokens))
