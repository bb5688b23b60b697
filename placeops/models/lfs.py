"""Recognizes the text file that Git leaves in place of a large file which it has not fetched."""

from pathlib import Path

from placeops.registry import require

_FIRST_LINE = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path, label: str = "it") -> None:
    if path.is_file():  # a pipe would be waited for
        with path.open("rb") as file:
            require(
                file.read(len(_FIRST_LINE)) != _FIRST_LINE,
                f"{label} is a Git LFS pointer, a few lines of text that stand for the real file.\n"
                "Fetch that with `git lfs pull`, or download it from the repository's page.",
            )
