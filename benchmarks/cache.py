"""Where the models are kept, and what torch.compile builds."""

import os
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "placeops-benchmarks")
