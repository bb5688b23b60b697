from placeops.registry import Array, Context, InvalidArgumentError


def embedding(ctx: Context, x: Array, weight: Array) -> Array:
    if (outside := x[(x < 0) | (x >= len(weight))]).size:
        raise InvalidArgumentError(
            f"embedding: id {outside[0]} is out of range for {len(weight)} rows."
        )
    return weight.take(x, axis=0)
