from .interpolation import BILINEAR

bilinear_interp = BILINEAR
