"""The ways in which an array can lie in memory. Each keeps its values."""

import tempfile

import numpy as np

from placeops.opdefs.casekit import one_of


class Subclass(np.ndarray):
    """Its arithmetic is not an array's, as with `numpy.matrix`."""

    def __array_ufunc__(self, *args, **kwargs):
        raise AssertionError("a subclass reached a kernel")


def _filled(target, array):
    target[...] = array
    return target


def transposed(array, rng):
    order = rng.permutation(array.ndim)
    return array.transpose(order).copy().transpose(np.argsort(order))


def stepped(array, rng):
    steps = rng.integers(1, 4, array.ndim) if array.ndim < 6 else np.ones(array.ndim, int)
    whole = np.full(array.shape * steps, 99, array.dtype)
    return _filled(whole[(*(slice(None, None, step) for step in steps), ...)], array)


def reversed_(array, rng):
    index = (*(slice(None, None, one_of(rng, -1, -1, 1)) for _ in array.shape), ...)
    return array[index].copy()[index]


def broadcast(array, rng):
    """Stride 0 along each axis where the values repeat."""
    kept = array
    for axis in range(array.ndim if array.size else 0):
        first = kept.take([0], axis)
        if np.broadcast_to(first, kept.shape).tobytes() == kept.tobytes():
            kept = first
    return np.broadcast_to(kept, array.shape)


def misaligned(array, rng):
    offset = int(rng.integers(1, 16))  # some suit the element but no vector
    block = np.empty(array.nbytes + offset, np.uint8)
    return _filled(np.ndarray(array.shape, array.dtype, block, offset), array)


def record_field(array, rng):
    """Strides that are no multiple of the element's size."""
    return _filled(np.zeros(array.shape, [("value", array.dtype), ("tag", "u1")])["value"], array)


def big_endian(array, rng):
    return array.byteswap().view(array.dtype.newbyteorder())


def memory_mapped(array, rng):
    """Mapped without the right to write, so that a kernel that tries is killed."""
    with tempfile.TemporaryFile() as file:
        offset = one_of(rng, 1, 8, 128)
        file.write(bytes(offset) + array.tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r", offset, array.shape)


def read_only(array, rng):
    view = array.view()
    view.flags.writeable = False
    return view


def subclassed(array, rng):
    return array.view(Subclass)


LAYOUTS = (transposed, stepped, reversed_, broadcast, misaligned, record_field, memory_mapped)


def disguise(array, rng, *, prefer_broadcast=False):
    """The array in a random mix of forms, and their names."""
    forms = [big_endian] if rng.random() < 0.15 else []
    if rng.random() < 0.75:
        forms.append(broadcast if prefer_broadcast else one_of(rng, *LAYOUTS))
    forms += [form for form in (read_only, subclassed) if rng.random() < 0.15]
    array = array.copy()
    for form in forms:
        array = form(array, rng)
    return array, [form.__name__.rstrip("_") for form in forms]
