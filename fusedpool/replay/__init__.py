"""The workings of `fusedpool replay`. The command is the interface: names in here may change.

reader, cells   trace files           -> Trace
config          settings and a Trace  -> Sizes
scheduler       who runs when, on `memory`, which owns the pools and the `markers`
report, plot    what came of it
"""
