"""Show each device, and whether it is usable or why not."""

import argparse
import platform
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

import placeops
from placeops.registry import Place, get_backend
from placeops.registry.internal import broken_plugins, has_op, open_place
from placeops.testing.runners.imports import import_modules

from .run import add_import_option
from .tables import table


class Device(NamedTuple):
    name: str
    usable: bool
    detail: str


def survey() -> Iterator[Device]:
    for name in placeops.list_devices():
        try:
            description = open_place(Place(name))
            ops = [op for op in map(placeops.get_op, placeops.list_ops()) if has_op(op, name)]
        except placeops.PlaceopsError as error:
            yield Device(name, False, str(error).partition("\n")[2] or str(error))
        else:
            count = get_backend(name).device_count()
            facts = [description, f"{count} devices" if count > 1 else "", f"{len(ops)} ops"]
            yield Device(name, True, "; ".join(filter(None, facts)))
    for name, reason in broken_plugins().items():
        yield Device(name, False, f"The plug-in {reason}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_import_option(parser)


def run(options: argparse.Namespace, console: Console) -> int:
    import_modules(options.imports)
    console.print(f"placeops {placeops.__version__}, Python {platform.python_version()}\n")
    devices = table("place", "usable", "detail")
    for device in survey():
        verdict = Text("yes", "green") if device.usable else Text("no", "red")
        devices.add_row(device.name, verdict, device.detail)
    console.print(devices)
    return 0
