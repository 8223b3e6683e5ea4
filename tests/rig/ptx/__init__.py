"""Runs the PTX that Triton and NVRTC make of the kernels on the CPU, thread by thread, and looks for races.

`machine` and `decode` know nothing of fusedpool. `compilers` makes the PTX, and `runner` joins it to a `Launcher`.
"""
