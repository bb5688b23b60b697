"""What the NPU can do: a generous chip, or one with the limits of a phone's or a camera's."""

from collections.abc import Mapping
from dataclasses import dataclass

from placeops.registry import INT_DTYPES, STORAGE_DTYPES, NotFoundError, OpDef, listed, require


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    dtypes: tuple[str, ...]
    """What it stores."""
    restricted: Mapping[str, tuple[str, ...]]
    """The ops whose instruction takes only some of those dtypes."""
    table_ops: tuple[str, ...] = ()
    """The ops that it interpolates from `tables.py`."""

    def dtypes_of(self, op: OpDef) -> list[str]:
        """The dtypes in which it has an op's instruction."""
        return [dtype for dtype in self.restricted.get(op.name, self.dtypes) if dtype in op.dtypes]

    def require_stored(self, dtype: str) -> None:
        if dtype not in self.dtypes:
            raise NotFoundError(
                f"The NPU has no {dtype} in its {self.name} profile.\n"
                f"It holds {', '.join(self.dtypes)}."
            )


_DTYPES = ("float16", "float32", *INT_DTYPES, "bool", *STORAGE_DTYPES)
_DEFAULT = Profile(
    "default",
    _DTYPES,
    # With a float16 one, composites would round their float32 operands in order to use it.
    {"eigvalsh": ("float32",), "widening_matmul": ("int8",)},
)
_EDGE = Profile(
    "edge",
    tuple(dtype for dtype in _DTYPES if dtype != "int64"),
    {"eigvalsh": ("float32",), "matmul": ("float16",), "widening_matmul": ("float16", "int8")},
    table_ops=("exp", "erf", "tanh"),
)
PROFILES = {profile.name: profile for profile in (_DEFAULT, _EDGE)}


def profile_named(name: str) -> Profile:
    require(
        isinstance(name, str) and name in PROFILES,
        f"the NPU's profile must be one of {listed(PROFILES)}, got {name!r}.",
    )
    return PROFILES[name]
