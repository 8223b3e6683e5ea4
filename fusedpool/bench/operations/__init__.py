"""`fusedpool bench`: single pool operations, each beside a baseline that does the same work.

`cases` lists the rows, and `workloads` says what each row does to an `allocator`. The allocators are `ours`, `stock`
and `plain`. `compare` checks, counts and times one row.
"""
