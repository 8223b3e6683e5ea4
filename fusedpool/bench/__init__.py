"""`fusedpool bench`: each operation beside a baseline that does the same work. Private: only the command imports it.

`cases` lists the rows, `workloads` and `markers` say what each one does, and `ours`, `stock` and `plain` do it.
"""
