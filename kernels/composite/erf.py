"""erf in NumPy, which has none: Taylor's series about the nearest of the C library's values.

This is not a composite. It is the `erf` of `array_primitives`.
"""

import functools
import math

import numpy as np

from placeops.registry import Array

_NODES_PER_UNIT = 1024
_END = 6
"""Beyond this, erf is 1 in float64."""
_DEGREE = 5
"""The degree of the series. The next term is below 1e-21."""
_CHUNK = 2**13


@functools.cache
def _coefficients() -> list[Array]:
    """The Taylor coefficients at each node a, lowest degree first.

    f = erf' has f⁽ⁿ⁺¹⁾ = -2 (a f⁽ⁿ⁾ + n f⁽ⁿ⁻¹⁾).
    """
    a = np.arange(_END * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    derivatives = [np.vectorize(math.erf)(a), 2 / math.sqrt(math.pi) * np.exp(-a * a)]
    for n in range(_DEGREE - 1):
        derivatives.append(-2 * (a * derivatives[-1] + n * derivatives[-2]))
    return [each / math.factorial(n) for n, each in enumerate(derivatives)]


def erf(x: Array) -> Array:
    """erf of each element, computed and returned in float64."""
    out = x.astype(np.float64, order="C").reshape(-1)
    for start in range(0, out.size, _CHUNK):
        chunk = out[start : start + _CHUNK]
        a = np.minimum(np.abs(chunk), _END)
        nodes = np.rint(np.fmin(a, _END) * _NODES_PER_UNIT)  # NaN stays in the offset alone
        offset, index, value = a - nodes / _NODES_PER_UNIT, nodes.astype(np.intp), 0.0
        for terms in reversed(_coefficients()):
            value = value * offset + terms[index]
        np.copysign(value, chunk, out=chunk)
    return out.reshape(x.shape)
