from .interpolation import NEAREST

nearest_interp_grad = NEAREST
