from .interpolation import NEAREST

nearest_interp = NEAREST
