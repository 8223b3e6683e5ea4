"""Test machinery: the back ends that run here, a GPU made of threads, and stand-ins for the CUDA runtime."""
