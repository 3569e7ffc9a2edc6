"""Lets Triton's interpreter run our Gluon kernels and their inline PTX on a CPU.

Layouts say only where values live, so they are ignored. What can go wrong in the logic is modelled:
shared memory starts as NaN, a copy lands no sooner than the kernel waits for it, a product reads its
operands as late as it may, and warpgroups are threads that meet only at their barriers.
"""

import functools
import sys
import threading
import types
from collections import deque

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from tests.backends import ptx

DEADLOCK_S = 60
_launch = types.SimpleNamespace(num_warps=4)
_barriers = threading.Condition()


class _Pending(threading.local):
    def __init__(self):
        self.copies, self.groups, self.products = [], deque(), deque()


_pending = _Pending()


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


class SharedMemory:
    layout = None

    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, list(data.shape)

    def index(self, number):
        assert 0 <= _number(number) < len(self.data)
        return SharedMemory(self.data[_number(number)], self.dtype)

    def reshape(self, shape):
        return SharedMemory(self.data.reshape([int(size) for size in shape]), self.dtype)

    def slice(self, start, length):
        return SharedMemory(self.data[_number(start) :][: _number(length)], self.dtype)

    def permute(self, order):
        return SharedMemory(self.data.transpose(order), self.dtype)

    def load(self, layout=None):
        return _tensor(self.data.copy(), self.dtype)

    def store(self, value):
        assert value.dtype == self.dtype
        self.data[...] = value.handle.data


def _allocate(dtype, shape, layout):
    data = np.empty([int(size) for size in shape], interpreter._get_np_dtype(dtype))
    data.view(np.uint8)[...] = 0xFF
    return SharedMemory(data, dtype)


def _start_copy(buffer, pointers, mask):
    value = tl.load(pointers, mask, other=0)
    buffer.data.view(np.uint8)[...] = 0xFF  # until it lands, the buffer holds neither old nor new
    _pending.copies.append(lambda: buffer.store(value))


def _commit_group():
    _pending.groups.append(_pending.copies)
    _pending.copies = []


def _wait_group(outstanding):
    while len(_pending.groups) > outstanding:
        for land in _pending.groups.popleft():
            land()


# An mbarrier's word holds how many arrivals end a phase, and above bit 16 how many there have been.
def _init_barrier(barrier, count):
    with _barriers:
        barrier.data[0] = count
        _barriers.notify_all()


def _arrive(barrier, count, pred=True):
    with _barriers:
        barrier.data[0] += count << 16 if pred else 0
        _barriers.notify_all()


def _wait_for_phase(barrier, parity, pred=True):
    def has_ended():
        assert not _launch.failures, "another warpgroup failed"
        if barrier.data[0] < 0:
            return False  # not set up yet. A named barrier waits for that, and those are not modelled
        arrivals, per_phase = divmod(int(barrier.data[0]), 1 << 16)
        return arrivals // per_phase % 2 != _number(parity)

    with _barriers:
        assert not pred or _barriers.wait_for(has_ended, DEADLOCK_S), "deadlock"


def _arrive_after_copies(barrier, increment_count):
    _commit_group()
    _wait_group(0)
    _arrive(barrier, 0 if increment_count else 128)


def _product(left, right, acc):
    left, right = (
        side.data if isinstance(side, SharedMemory) else side.handle.data for side in (left, right)
    )
    with np.errstate(all="ignore"):
        return left.astype(np.float32) @ right.astype(np.float32) + acc


def _warpgroup_mma(left, right, acc, use_acc=True, is_async=True):
    result = _tensor(np.full_like(acc.handle.data, np.nan), tl.float32)
    _pending.products.append(
        lambda: np.copyto(result.handle.data, _product(left, right, acc.handle.data * use_acc))
    )
    return result


def _warpgroup_mma_wait(outstanding, deps):
    while len(_pending.products) > outstanding:
        _pending.products.popleft()()
    return deps[0] if len(deps) == 1 else deps


def _warp_specialize(partitions, *_):
    _launch.failures = []

    def run(function, arguments):
        try:
            function(*arguments)
        except Exception as error:
            with _barriers:  # the others would wait for this one until the deadline
                _launch.failures.append(error)
                _barriers.notify_all()

    threads = [threading.Thread(target=run, args=partition) for partition in partitions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if _launch.failures:
        raise _launch.failures[0]


def _inline_asm(source, constraints, arguments, dtype, is_pure, pack):
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    inputs = [
        value.handle.data if isinstance(value, tl.tensor) else np.array(int(value)) for value in arguments
    ]
    outputs = ptx.run(getattr(source, "value", source), inputs, len(dtypes))
    if outputs is None:
        return None
    tensors = [
        _tensor(data.astype(interpreter._get_np_dtype(d)), d) for data, d in zip(outputs, dtypes, strict=True)
    ]
    return tuple(tensors) if isinstance(dtype, tuple) else tensors[0]


def _constexpr_function(function):
    return functools.wraps(function)(lambda *args: function(*(getattr(arg, "value", arg) for arg in args)))


def _jit(function=None, **options):
    if function is None:
        return functools.partial(_jit, **options)
    function.__globals__.setdefault("tl", tl)  # the interpreter finds the language through a kernel's globals
    return triton.jit(function, **options)


def _gpu_only(*_):
    raise NotImplementedError("bulk tensor copies run only on a GPU")


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    return module


def _install_gluon():
    layouts = (
        "Blocked Slice DotOperand DistributedLinear NVMMADistributed NVMMAShared SharedLinear SwizzledShared"
    )
    language = _module(
        "triton.experimental.gluon.language",
        __getattr__=lambda name: getattr(tl, name),
        **{f"{name}Layout": lambda *_, **__: None for name in layouts.split()},
        arange=lambda start, end, layout: tl.arange(start, end),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        convert_layout=lambda value, layout, assert_trivial=False: value,
        num_warps=lambda: _launch.num_warps,
        barrier=lambda: None,
        allocate_shared_memory=_allocate,
        warp_specialize=_warp_specialize,
    )
    gluon.jit, gluon.constexpr_function, gluon.language = _jit, _constexpr_function, language
    async_copy = types.SimpleNamespace(
        async_load=_start_copy,
        commit_group=_commit_group,
        wait_group=_wait_group,
        mbarrier_arrive=_arrive_after_copies,
    )
    _module(
        "triton.experimental.gluon.language.nvidia.ampere",
        async_copy=async_copy,
        mma_v2=lambda left, right, acc: _tensor(_product(left, right, acc.handle.data), tl.float32),
    )
    _module(
        "triton.experimental.gluon.language.nvidia.hopper",
        async_copy=async_copy,
        mbarrier=types.SimpleNamespace(
            MBarrierLayout=lambda: None, init=_init_barrier, wait=_wait_for_phase, arrive=_arrive
        ),
        tma=types.SimpleNamespace(async_load=_gpu_only, async_store=_gpu_only),
        fence_async_shared=lambda: None,
        warpgroup_mma=_warpgroup_mma,
        warpgroup_mma_wait=_warpgroup_mma_wait,
    )
    tl.block_type.layout = None


def install():
    """Call before any kernel is imported."""
    _install_gluon()
    tl.inline_asm_elementwise = _inline_asm
    launch, patch_tensor = interpreter.GridExecutor.__call__, interpreter._patch_lang_tensor

    def launch_once_patched(self, *args, **kwargs):
        _launch.num_warps = kwargs.get("num_warps", 4)
        self.constexprs = [name for name, hint in self.fn.__annotations__.items() if "constexpr" in str(hint)]
        scope = interpreter._patch_lang(tl.standard.max.fn)
        try:
            return launch(self, *args, **kwargs)
        finally:
            scope.restore()

    def patch_tensor_for_numpy_2_4(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", _number)

    def splat_keeping_dtype(self, block_type, scalar):
        """The interpreter's own turns the result of a comparison back into the type that was compared."""
        return interpreter.TensorHandle(
            np.full(block_type.shape, scalar.data.item(), scalar.data.dtype), scalar.dtype
        )

    to_tensor = TritonSemantic.to_tensor

    def unwrapped_to_tensor(self, value, *args, **kwargs):
        """Here a constant minus a tensor is a constant that holds a tensor, which Triton 3.7 refuses."""
        return to_tensor(self, value.value if isinstance(value, tl.constexpr) else value, *args, **kwargs)

    rewrite, parsing = interpreter.FunctionRewriter.rewrite_ast, threading.Lock()

    def rewrite_in_turn(self):
        """Python 3.11's parser can fail when two warpgroups' threads are in it at once."""
        with parsing:
            return rewrite(self)

    TritonSemantic.to_tensor = unwrapped_to_tensor
    interpreter.FunctionRewriter.rewrite_ast = rewrite_in_turn
    interpreter.InterpreterBuilder.create_splat = splat_keeping_dtype
    interpreter.GridExecutor.__call__ = launch_once_patched
    interpreter._patch_lang_tensor = patch_tensor_for_numpy_2_4
    # Triton patches its whole language again for each call of a helper, which takes most of the time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
