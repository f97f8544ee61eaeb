"""Compiles the matcher's irregular loops with numba. They run on the host, for every device."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# Reassociation lets sums be vectorised. Infinities and NaNs keep IEEE semantics.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def compile_loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile at the first call, and cache in `__pycache__` or the user's cache directory."""
    try:
        return cast(Function, numba.njit(function, cache=True, **_OPTIONS))
    except RuntimeError:  # No directory is writable.
        return cast(Function, numba.njit(function, **_OPTIONS))


def inline_loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into each compiled caller. Python code can't call it."""
    return cast(
        Function, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    )


def _define_count_bits(_context: Any, _word: Any) -> Any:
    return numba.int64(numba.uint64), lambda _, builder, __, words: builder.ctpop(words[0])


def _define_prefetch(_context: Any, _address: Any) -> Any:
    def generate_call(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        # The flags select a read, every cache level, and the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return numba.void(numba.int64), generate_call


# Starts loading an address into the cache. An invalid address is harmless.
prefetch: Callable[[Any], None] = intrinsic(_define_prefetch)
# Returns the number of set bits of a uint64.
count_bits: Callable[[Any], int] = intrinsic(_define_count_bits)
