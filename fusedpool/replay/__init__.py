"""The workings of `fusedpool replay`. The command is the interface: names in here may change.

traces/                  read a request log into a `Trace`
config                   the options, and the pools' `Sizes` for a trace
scheduler                takes the steps: who starts from `waiting`, who decodes, and who is retracted
admission, stock_budget  who may start, with the plugin and without
results                  what follows a step: Mamba checkpoints, and what goes to the prefix cache
cache, eviction          the prefix cache's tree, and what it gives up
memory                   makes every call on the `pools`, and keeps the `markers`
report, plot             what came of a replay
fit, flags               the smallest sizes that carry a trace, and SGLang's flags for them
models/, plan/           from a model and GPUs to those sizes in bytes
"""
