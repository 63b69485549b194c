"""Scalar arithmetic for the CPU kernels, in forms that LLVM turns into vector instructions.

NumPy has no bfloat16, so those tensors reach a kernel as int16. `load_float32` and `round_to_storage`
hide the difference, and all arithmetic is in float32.
"""

from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba import njit, types

f32 = np.float32
intrinsic: Any = numba.extending.intrinsic  # its stub keeps the first parameter, which callers do not pass
_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()

# Not full fast-math: a NaN has to reach the learner's check instead of being optimised away.
JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}


@intrinsic
def load_float32(_: Any, element: Any) -> Any:
    """Return a stored element as float32."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if element == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), _FLOAT)

    return types.float32(element), generate_code


@intrinsic
def round_to_storage(_: Any, value: Any, array: Any) -> Any:
    """Return `value` as an element of `array`, rounded to nearest even."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        bits = builder.bitcast(args[0], _I32)
        rounding_bias = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, rounding_bias), _I32(16)), _I16)

    return array.dtype(types.float32, array), generate_code


@intrinsic
def _compute_power_of_two(_: Any, exponent_value: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        exponent = builder.add(builder.fptosi(args[0], _I32), _I32(127))
        return builder.bitcast(builder.shl(exponent, _I32(23)), _FLOAT)

    return types.float32(types.float32), generate_code


@intrinsic
def hash_to_uniform(_: Any, counter: Any) -> Any:
    """Hash a 32-bit `counter` to a uniform number in [0, 1)."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = args[0]
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _I32(shift))), _I32(factor))
        return builder.fmul(builder.sitofp(builder.lshr(bits, _I32(8)), _FLOAT), _FLOAT(2.0**-24))

    return types.float32(types.uint32), generate_code


@njit(forceinline=True, **JIT_OPTIONS)
def tanh(x: Any) -> Any:
    """The [9/8] Pade approximant; the error is below 1e-5."""
    x = f32(6.3) if x > f32(6.3) else x
    x = f32(-6.3) if x < f32(-6.3) else x
    s = x * x
    numerator = f32(34459425) + s * (f32(4729725) + s * (f32(135135) + s * (f32(990) + s)))
    denominator = f32(34459425) + s * (f32(16216200) + s * (f32(945945) + s * (f32(13860) + s * f32(45))))
    return x * numerator / denominator


@njit(forceinline=True, **JIT_OPTIONS)
def sigmoid(x: Any) -> Any:
    return f32(0.5) + f32(0.5) * tanh(f32(0.5) * x)


@njit(forceinline=True, **JIT_OPTIONS)
def exp(x: Any) -> Any:
    """For x <= 0. The lower bound keeps results and their products out of the slow subnormal range."""
    x = f32(-60) if x < f32(-60) else x
    exponent_value = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - exponent_value * f32(0.6931471806)
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (f32(1) + r * (f32(1) + r * (f32(0.5) + r * tail))) * _compute_power_of_two(exponent_value)
