"""`run_op` and `vjp` on Dask arrays, for every op that declares how it splits."""

try:
    from .calls import run_op, vjp
except ModuleNotFoundError as error:
    error.add_note("placeops.interop.dask needs the extra: in a clone, pip install '.[dask]'")
    raise

__all__ = ["run_op", "vjp"]
