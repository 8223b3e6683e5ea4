"""From a model, GPUs and a trace to SGLang's flags.

gpus      a GPU's name -> its memory and speed
server    a model on some GPUs: what a token costs, what is left for the pools, and how long a step takes
requests  the parts of a trace that a plan replays
split     the best use of that memory
advice    what was assumed, and what would fit
answers   the least memory and the best split, each with its flags
"""
