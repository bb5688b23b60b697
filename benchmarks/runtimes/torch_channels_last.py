import functools

import torch

from . import as_arrays as as_arrays
from . import torch as eager

prepare = functools.partial(eager.prepare, layout=torch.channels_last)
