"""Gives a back end's `compile_program` only the first steps of a model, for a bisection."""

from collections.abc import Sequence
from dataclasses import replace

from placeops.program import Liveness, Program, Step
from placeops.registry import Backend


class PartialCompiler:
    """Steps are counted over all the Programs that it gets, since a new shape brings more."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.steps: list[tuple[str, str]] = []
        """Each step so far, and its node in the file."""

    def __call__(self, backend: Backend, program: Program, steps: Sequence[Step]) -> Sequence[Step]:
        count, calls = max(self._count - len(self.steps), 0), program.instructions
        self.steps += [(f"step {k}, {x}", str(x.source)) for k, x in enumerate(calls)]
        if count >= len(steps):
            return backend.compile_program(program, steps)
        if not count:
            return steps
        liveness = Liveness(calls, program.outputs)
        made = (x for each in calls[:count] for x in each.outputs)
        outputs = tuple(x for x in made if liveness.outlives(x, count - 1))
        first = replace(program, instructions=calls[:count], outputs=outputs)
        return [*backend.compile_program(first, steps[:count]), *steps[count:]]
