from .interpolation import BILINEAR

bilinear_interp_grad = BILINEAR
