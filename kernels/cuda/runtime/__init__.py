"""All that talks to CUDA: devices, NVRTC, launches, memory, transfers, cuBLAS and cuSOLVER."""
