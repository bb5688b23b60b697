from placeops.registry import Array, Context, InvalidArgumentError


class _Lookup:
    """Not a formula on Terms, which would widen the whole table of a 16-bit model."""

    def needs(self, dtype: str) -> list[tuple[str, str]]:
        return [("gather", dtype)]

    def __call__(self, ctx: Context, x: Array, weight: Array) -> Array:
        try:
            return ctx.run_op("gather", weight, x)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"embedding: an id is out of range for {weight.shape[0]} rows.\n{error}"
            ) from error


embedding = _Lookup()
