"""Says, in an error from a replay, which call of the Program or node of the model failed."""

from collections.abc import Sequence

from placeops.registry import PlaceopsError

from .ir import Program, Values


def sources_between(program: Program, inputs: Values, outputs: Values) -> list[str]:
    """The sources of the instructions that compute these outputs from these inputs, in order."""
    known, sources = {None, *inputs}, []
    needed = set(outputs) - known
    for each in reversed(program.instructions):
        if not needed.isdisjoint(each.outputs):
            needed.update(value for value in each.reads() if value not in known)
            sources.append(each.source)
    return list(dict.fromkeys(str(each) for each in reversed(sources) if each is not None))


def name_sources(error: Exception, sources: Sequence[str]) -> None:
    """Prefix a PlaceopsError's message with where it arose. Any other error gets a note."""
    if not sources:
        return
    where = sources[0] if len(sources) == 1 else f"between {sources[0]} and {sources[-1]}"
    if isinstance(error, PlaceopsError) and len(error.args) == 1:
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"In a replay: {where}")
