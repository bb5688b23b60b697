"""The kernels that reduce along an axis and then rewrite it: norms, softmax and cos_sim."""
