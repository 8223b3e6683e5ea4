"""The workings of `fusedpool tune`. The command is the interface: names in here may change.

space        the candidates for each operation
workloads    calls of a given size on scratch pools; `traffic` finds the sizes that a replay makes
contest      checks candidates against the reference, and times them
search       picks a winner for each size; `buckets` turns the winners into size ranges
store        writes the table, which `tuning.lookup` reads
resources    compiles for a GPU that need not be here, for registers, spills and shared memory
"""
