"""The engine that runs the primitives in OpenCL C, through pyopencl."""
