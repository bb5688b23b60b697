"""What a compiler needs spelled its own way, and what its device looks like to the templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from placeops.registry import DTYPES, require


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A launch is a number of groups, which never wait for each other."""

    threads: int = 1
    """In a group: a power of two. With one, a group takes a long run of memory, as suits a CPU."""
    vector_bytes: int = 64
    """What a thread takes at once of a loop's widest array, in at most 16 lanes."""
    vectors: int = 1
    """With several threads: how many such vectors each loads before it uses one."""
    has_fast_float64: bool = True
    """Whether to sum float32 in float64. If not, only a float64 array brings float64 code."""
    specializes: bool = True
    """Whether to compile a kernel for each way in which its operands broadcast."""


@dataclass(frozen=True, kw_only=True)
class Dialect(Machine):
    """A language that is nearly C. Change one with `dataclasses.replace`."""

    prelude: str
    """It defines the qualifiers GLOBAL and INLINE, the loop pragmas UNROLL, ROLLED and VECTORIZE,
    and with threads SHARED and BARRIER.
    It may define TILE, LOAD and STORE, to move a vector in a way of its own."""
    entry: str
    """The kernel's head, of `{parameters}`, their `{count}` and `{threads}`. One more buffer has
    that many `offsets` in bytes and then the `table`, all int64. The head must define both."""
    parameter: str
    """Buffer `{k}` among the parameters. Buffers may be the same, so none is `restrict`."""
    buffer: str = "(b{k} + offsets[{k}])"
    """The address of buffer k."""
    group: str = "group"
    """The number of the group."""
    thread: str = "0"
    """The number of a thread within its group."""
    int64: str = "long long"
    intrinsics: Mapping[str, str] = field(default_factory=dict)
    """The `spellings` that the language needs: of bit casts, and of "mul_hi" for 64 bits. With
    "shuffle", `subgroup` threads swap values without SHARED memory."""
    subgroup: int = 1
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The expression for a function of its operands `{0}`, `{1}` and `{2}`, by its name or by that
    and its result's dtype, as in "exp" or "exp.float32". Any other is called by its own name."""

    def __post_init__(self) -> None:
        for name in ("threads", "vector_bytes", "vectors", "subgroup"):
            value = getattr(self, name)
            is_power = type(value) is int and value > 0 and value.bit_count() == 1
            require(is_power, f"a dialect's {name} must be a power of two, got {value!r}.")
        require(
            self.threads == 1 or (self.thread != "0" and "BARRIER" in self.prelude),
            "a dialect with several threads needs a `thread`, and a prelude with BARRIER.",
        )
        for key, text in {**self.intrinsics, **self.spellings}.items():
            dtype = key.partition(".")[2] or "bool"
            require(dtype in DTYPES, f"the spelling {key!r} must end in a dtype such as float32.")
            is_plain = not {"{", "}"} & set(re.sub(r"{{|}}|{[012]}", "", text))
            require(is_plain, f"in the spelling of {key}, double each brace but those of {{0}}.")


def _through_a_union(source: str, target: str) -> str:
    return f"((union {{{{ {source} from; {target} to; }}}}){{{{{{0}}}}}}).to"


C = Dialect(
    prelude="""\
#include <stdbool.h>
#include <tgmath.h>
#define GLOBAL
#define INLINE static inline
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED
#define VECTORIZE _Pragma("GCC unroll 1")""",
    entry="""\
void run(char* const* buffers, long long group) {{
 {parameters}
  const long long *offsets = (const long long*)buffers[{count}], *table = offsets + {count};""",
    parameter=" char* b{k} = buffers[{k}];",
    intrinsics={
        "as_float32": _through_a_union("unsigned", "float"),
        "as_uint32": _through_a_union("float", "unsigned"),
        "as_float64": _through_a_union("unsigned long long", "double"),
        "as_uint64": _through_a_union("double", "unsigned long long"),
        "mul_hi": "(unsigned long long)((unsigned __int128){0} * {1} >> 64)",
    },
)
"""C11 for GCC or Clang. Compile it with -ffp-contract=off, and never with -ffast-math."""

OPENCL = Dialect(
    threads=64,
    vector_bytes=16,
    vectors=2,
    has_fast_float64=False,
    prelude="""\
#pragma OPENCL FP_CONTRACT OFF
#define GLOBAL global
#define INLINE static inline
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll") _Pragma("clang loop vectorize(disable)")
#define VECTORIZE UNROLL
#define SHARED local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)""",
    entry="""\
kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void run({parameters}global const long* offsets) {{
  global const long* table = offsets + {count};""",
    parameter="global char* b{k}, ",
    group="get_group_id(0)",
    thread="get_local_id(0)",
    int64="long",
    intrinsics={
        "as_float32": "as_float({0})",
        "as_uint32": "as_uint({0})",
        "as_float64": "as_double({0})",
        "as_uint64": "as_ulong({0})",
    },
)
"""OpenCL C 1.2, laid out for a GPU. It needs no extension, but for arrays of float64."""

OPENCL_CPU = replace(OPENCL, threads=1, vector_bytes=64, vectors=1)
"""The same language, laid out for a CPU or a DSP."""
