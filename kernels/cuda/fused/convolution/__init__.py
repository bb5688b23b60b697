"""Convolution, its transpose and their gradients.

`problem` says what is computed, `products` does it in cuBLAS, and `direct` in one kernel where
there is no product to speak of. `operations` chooses between them.
"""
