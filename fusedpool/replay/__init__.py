"""The workings of `fusedpool replay`. The command is the interface: names in here may change.

reader, cells   trace files           -> Trace
config          settings and a Trace  -> Sizes
scheduler       who runs when: from `waiting`, with the prefix `cache`, on `memory`
memory          makes every call on the `pools`, and keeps the `markers`
report, plot    what came of it
fit, flags      the smallest Sizes that carry a Trace, and SGLang's flags for them
"""
