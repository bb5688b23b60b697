"""Poison and guard bands for all that NumPy allocates, through its handler (NEP 49).

The handler is native code, in LLVM's IR since llvmlite is the one compiler that we can count on.
A ctypes callback would swallow Ctrl-C, and could not free an array while the interpreter exits.
"""

import contextlib
import contextvars
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from ctypes import PYFUNCTYPE, c_char_p, c_int64, c_void_p, py_object
from typing import Any

from placeops.registry import FallbackWarning, delay_fork, reason_of

GUARD_BYTES = 512
"""A band's size: a multiple of every device's alignment, so that it changes no kernel's path."""
SENTINEL = 0xA5
"""Fills the bands of an allocation. It is no NaN, as what is read past an input's end would be."""

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # in NumPy's C API, whose table only grows
_HEADER_BYTES = 32

# A block is a header, a band, the data and a band. It is on the state's circular list until its
# bands are checked: when it is freed, or else at the sweep. The GIL guards the list.
_SOURCE = """
%Header = type {{ ptr, ptr, i64 }}              ; previous, next, size
%State = type {{ ptr, ptr, i64, i64, i64, i64 }}  ; as _State
@band = constant [{guard} x i8] c"{band}"
declare ptr @memset(ptr, i32, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)

define void @link(ptr %first, ptr %second) {{
  %next = getelementptr %Header, ptr %first, i32 0, i32 1
  store ptr %second, ptr %next
  store ptr %first, ptr %second
  ret void
}}

define i64 @size_of(ptr %block) {{
  %field = getelementptr %Header, ptr %block, i32 0, i32 2
  %size = load i64, ptr %field
  ret i64 %size
}}

define ptr @allocate(ptr %state, i64 %size, i32 %fill) {{
  %total = add i64 %size, {overhead}
  %block = call ptr {malloc}(ptr {context}, i64 %total)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %none, label %prepare
none:
  ret ptr null
prepare:
  %counter = getelementptr %State, ptr %state, i32 0, i32 5
  %counted = load i64, ptr %counter
  %sum = add i64 %counted, %size
  store i64 %sum, ptr %counter
  %field = getelementptr %Header, ptr %block, i32 0, i32 2
  store i64 %size, ptr %field
  %last = load ptr, ptr %state
  call void @link(ptr %last, ptr %block)
  call void @link(ptr %block, ptr %state)
  %before = getelementptr i8, ptr %block, i64 {header}
  %data = getelementptr i8, ptr %before, i64 {guard}
  %after = getelementptr i8, ptr %data, i64 %size
  call ptr @memcpy(ptr %before, ptr @band, i64 {guard})
  call ptr @memset(ptr %data, i32 %fill, i64 %size)
  call ptr @memcpy(ptr %after, ptr @band, i64 {guard})
  ret ptr %data
}}

define void @check_band(ptr %band, i64 %size, ptr %finding) {{
  %order = call i32 @memcmp(ptr %band, ptr @band, i64 {guard})
  %intact = icmp eq i32 %order, 0
  %known = load i64, ptr %finding
  %found = select i1 %intact, i64 %known, i64 %size
  store i64 %found, ptr %finding
  ret void
}}

define void @check_and_unlink(ptr %state, ptr %block) {{
  %previous = load ptr, ptr %block
  %unlinked = icmp eq ptr %previous, %block
  br i1 %unlinked, label %done, label %check
check:
  %size = call i64 @size_of(ptr %block)
  %before = getelementptr i8, ptr %block, i64 {header}
  %data = getelementptr i8, ptr %before, i64 {guard}
  %after = getelementptr i8, ptr %data, i64 %size
  %underrun = getelementptr %State, ptr %state, i32 0, i32 3
  %overrun = getelementptr %State, ptr %state, i32 0, i32 4
  call void @check_band(ptr %before, i64 %size, ptr %underrun)
  call void @check_band(ptr %after, i64 %size, ptr %overrun)
  %field = getelementptr %Header, ptr %block, i32 0, i32 1
  %next = load ptr, ptr %field
  call void @link(ptr %previous, ptr %next)
  call void @link(ptr %block, ptr %block)
  br label %done
done:
  ret void
}}

define void @sweep(ptr %state) {{
  br label %loop
loop:
  %last = load ptr, ptr %state
  call void @check_and_unlink(ptr %state, ptr %last)
  %empty = icmp eq ptr %last, %state
  br i1 %empty, label %done, label %loop
done:
  ret void
}}

define ptr @debug_malloc(ptr %state, i64 %size) {{
  %field = getelementptr %State, ptr %state, i32 0, i32 2
  %wide = load i64, ptr %field
  %poison = trunc i64 %wide to i32
  %data = call ptr @allocate(ptr %state, i64 %size, i32 %poison)
  ret ptr %data
}}

define ptr @debug_calloc(ptr %state, i64 %count, i64 %itemsize) {{
  %size = mul i64 %count, %itemsize
  %data = call ptr @allocate(ptr %state, i64 %size, i32 0)
  ret ptr %data
}}

define void @debug_free(ptr %state, ptr %data, i64 %ignored) {{
  %absent = icmp eq ptr %data, null
  br i1 %absent, label %done, label %release
release:
  %block = getelementptr i8, ptr %data, i64 -{offset}
  call void @check_and_unlink(ptr %state, ptr %block)
  %size = call i64 @size_of(ptr %block)
  %total = add i64 %size, {overhead}
  call void {free}(ptr {context}, ptr %block, i64 %total)
  br label %done
done:
  ret void
}}

define ptr @debug_realloc(ptr %state, ptr %old, i64 %size) {{
  %gil = call i32 {take_gil}()                  ; np.fromfile calls this without it
  %new = call ptr @debug_malloc(ptr %state, i64 %size)
  %failed = icmp eq ptr %new, null
  %absent = icmp eq ptr %old, null
  %skip = or i1 %failed, %absent
  br i1 %skip, label %done, label %move
move:
  %block = getelementptr i8, ptr %old, i64 -{offset}
  %had = call i64 @size_of(ptr %block)
  %grows = icmp ult i64 %had, %size
  %kept = select i1 %grows, i64 %had, i64 %size
  call ptr @memcpy(ptr %new, ptr %old, i64 %kept)
  call void @debug_free(ptr %state, ptr %old, i64 0)
  br label %done
done:
  call void {drop_gil}(i32 %gil)
  ret ptr %new
}}
"""
_FUNCTIONS = ("malloc", "calloc", "realloc", "free")


class _Handler(ctypes.Structure):
    """PyDataMem_Handler."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, c_void_p) for name in ("context", *_FUNCTIONS)),
    )


class _State(ctypes.Structure):
    """The handler's state. `underrun` and `overrun` are the size of a damaged block, or 0."""

    _fields_ = (
        *((name, c_void_p) for name in ("last", "first")),
        *((name, c_int64) for name in ("poison", "underrun", "overrun", "allocated")),
    )


_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"mem_handler"


def _keep_forever(*objects: object) -> None:
    """Leaks the objects, since an array may call its handler after every module is gone."""
    ctypes.pythonapi.Py_IncRef(py_object(objects))


def _pointer(address: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(address, c_void_p).value} to ptr)"


class _Library:
    def __init__(self) -> None:
        import llvmlite.binding as llvm
        from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

        api = ctypes.cast(
            _capsule_pointer(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_void_p)
        )
        capsule = py_object.from_address(api[_DEFAULT_HANDLER]).value
        default = _Handler.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
        source = _SOURCE.format(
            guard=GUARD_BYTES,
            band=f"\\{SENTINEL:02X}" * GUARD_BYTES,
            header=_HEADER_BYTES,
            offset=_HEADER_BYTES + GUARD_BYTES,
            overhead=_HEADER_BYTES + 2 * GUARD_BYTES,
            context=_pointer(default.context) if default.context else "null",
            malloc=_pointer(default.malloc),  # NumPy's own, which asks for huge pages
            free=_pointer(default.free),
            take_gil=_pointer(ctypes.pythonapi.PyGILState_Ensure),
            drop_gil=_pointer(ctypes.pythonapi.PyGILState_Release),
        )
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        context = llvm.create_context()
        module = llvm.parse_assembly(source, context)
        engine = llvm.create_mcjit_compiler(module, machine)
        _keep_forever(engine, module, context, machine, _CAPSULE_NAME)
        engine.finalize_object()
        self.functions = [engine.get_function_address(f"debug_{name}") for name in _FUNCTIONS]
        self.sweep = PYFUNCTYPE(None, c_void_p)(engine.get_function_address("sweep"))
        self.set_handler = PYFUNCTYPE(py_object, py_object)(api[_SET_HANDLER])
        self._own = threading.local()

    def handler(self) -> tuple[object, _State]:
        """This thread's handler and state, so that concurrent checks keep their findings apart."""
        if not hasattr(self._own, "handler"):
            state = _State()
            state.first = state.last = ctypes.addressof(state)
            handler = _Handler(b"placeops_checker", 1, state.first, *self.functions)
            _keep_forever(state, handler)
            self._own.handler = _new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None), state
        return self._own.handler  # type: ignore[no-any-return]


@functools.cache
def _library() -> _Library | str:
    """The compiled handler, or why there is none: it needs llvmlite and a private NumPy name."""
    try:
        with delay_fork():
            return _Library()
    except Exception as error:
        reason = reason_of(error)
    message = f"NumPy's allocator cannot be replaced, so poison and guard check less: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return reason


def problem() -> str | None:
    """Why `debug_handler` cannot be used, if so."""
    return library if isinstance(library := _library(), str) else None


@contextlib.contextmanager
def debug_handler(poison: int, on_damage: Callable[[int, bool], None]) -> Iterator[None]:
    """Fill this context's new arrays with the byte `poison`, and check their bands at the end.

    `on_damage(nbytes, is_past_the_end)` is told of an array whose band was written to. An error
    leaves the handler installed, so use a context of its own.
    """
    library = _library()
    assert isinstance(library, _Library)
    handler, state = library.handler()
    library.sweep(ctypes.addressof(state))  # what a call that raised has left
    state.poison, state.underrun, state.overrun = poison, 0, 0
    previous = library.set_handler(handler)
    yield
    # No `finally`: after Ctrl-C the collector would run it in some other context.
    library.set_handler(previous)
    library.sweep(ctypes.addressof(state))
    if state.underrun or state.overrun:
        on_damage(state.overrun or state.underrun, bool(state.overrun))


def bytes_allocated(call: Callable[[], object]) -> int:
    """All that NumPy allocates in the call, freed or not; 0 if there is a `problem`."""
    if isinstance(library := _library(), str):
        call()
        return 0
    _, state = library.handler()
    before = state.allocated

    def counted() -> None:
        with debug_handler(0, lambda *_: None):
            call()

    contextvars.copy_context().run(counted)
    return int(state.allocated - before)
