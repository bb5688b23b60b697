"""Matrix products in float32. Read `microkernel`, `packing` and `blocked`, in that order."""
