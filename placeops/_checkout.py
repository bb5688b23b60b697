"""Lets a clone run where git could not make symlinks, as on Windows.

There, the links from this folder to the root's `registry`, `opdefs` and `kernels` are text files.
"""

import os
import sys

_package = os.path.dirname(__file__)
if os.path.isfile(os.path.join(_package, "registry")):
    sys.modules["placeops"].__path__.append(os.path.dirname(_package))
