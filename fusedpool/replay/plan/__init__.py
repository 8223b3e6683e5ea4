"""From a trace, and a model on some GPUs or a running server, to SGLang's flags.

gpus      a GPU's name -> its memory and speed
choices   what SGLang chooses for a model on a GPU
drafts    the memory of speculative decoding
server    a model on some GPUs: what a token takes, what is left for the pools, and how long a step takes
running   a running server's /server_info or start-up log -> the pools that it got
requests  the parts of a trace that a plan replays
split     the best use of the pools' memory
advice    what was assumed, and what would fit
answers   the least memory and the best split, each with its flags, with the plugin and without
"""
