"""The Triton kernels, one file each, mirroring `csrc/`. `ops.py` says what each does, and what its arguments hold.

Loops are `while` loops, since Triton 3.6's interpreter cannot run `range` to a run-time bound. A scalar condition
narrows a vector mask through `tl.where`, never `&`, since the interpreter broadcasts a scalar comparison in the type of
its operands. `debug_barrier` is what orders one lane's store before another's load; `volatile` only keeps NVIDIA's
compiler from reusing a value, and AMD's may drop it.
"""
