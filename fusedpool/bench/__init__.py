"""`fusedpool bench`: fusedpool beside a baseline that does the same work. It is no part of the public API.

There are two modes. `scheduler` runs SGLang's real scheduler, and `operations` times single pool operations. Both
repeat, summarise and judge their runs through `harness`, and count GPU work through `counting`.
"""
