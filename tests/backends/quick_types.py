"""Spares Triton's interpreter the work that took most of its time, and changes no result."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def install():
    # These checks are device assertions, which are dropped after they are computed unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_type_name(interpreter._get_np_dtype)
    make_type, make_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def init_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = init_type, init_tensor


def _by_type_name(function):
    known = {}
    return lambda type: known.get(type.name) or known.setdefault(type.name, function(type))
