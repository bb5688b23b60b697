"""Compiles the generator's kernels with Numba's LLVM, for the CPU that Numba chose."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from placeops.kernels.loops.cache import cache_folder, cached
from placeops.kernels.loops.dialects import Machine
from placeops.kernels.loops.listing import write_kernel
from placeops.kernels.loops.llvm import LlvmCode
from placeops.kernels.loops.template import Form

from .internals import cpu_model
from .jit import compiling, has_float16_instructions
from .pointers import pointer

MACHINE = Machine()


def source_of(form: Form) -> str:
    code = LlvmCode(form.width, converts_float16=has_float16_instructions())
    return write_kernel(code, form, MACHINE).source(str(form.loop))


def _new_target() -> Any:
    triple, cpu, features = cpu_model()
    target = binding.Target.from_triple(triple)
    relocations = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, reloc=relocations, jit=True)


_target = functools.cache(_new_target)


@functools.cache
def _engine() -> Any:
    """It is never dropped, since a recording holds bare addresses."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_target())


def _machine_code(source: str) -> bytes:
    """The vectors are explicit, so a few passes do all that is left, in a fraction of the time."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = _target().triple, str(_target().target_data)
    passes = binding.create_new_module_pass_manager()
    for name in ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg"):
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(_target(), binding.PipelineTuningOptions()))
    return bytes(_target().emit_object(module))


@functools.cache
def address_of(form: Form) -> int:
    source = source_of(form)
    name = f"loop_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    source = source.replace("@run(", f"@{name}(")
    folder = Path(numba.config.CACHE_DIR or cache_folder(), "loops")
    key = source, cpu_model(), binding.llvm_version_info
    with compiling():
        if not _engine().get_function_address(name):
            binary = cached(folder, key, lambda: _machine_code(source))
            _engine().add_object_file(binding.ObjectFileRef.from_data(binary))
            _engine().finalize_object()
        return int(_engine().get_function_address(name))


@intrinsic
def call_kernel(_: Any, address: Any, arrays: Any, table: Any, group: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pairs = zip((arrays, table), arguments[1:3], strict=True)
        given = [context.make_array(kind)(context, builder, x).data for kind, x in pairs]
        given.append(arguments[3])
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(pointer(builder, arguments[0], kind), given)

    return types.none(types.int64, arrays, table, types.int64), emit
