"""`fusedpool bench --scheduler`: SGLang's real scheduler with the model stubbed out, stock beside fusedpool.

`set_ups` says what is served, `runs` hands each job to a `worker` process, and `compare` turns the runs into figures.
The worker imports SGLang, and forks one engine for each side. There `serving` runs the engine, `stubs` replaces the
model, `clock` takes the times and `gpu_work` the counts.

On a CPU, `cpu_server` starts the engine as for a GPU, `config_only` spares it the model's memory, and `gpu_host`
charges it for its launches and uploads. `stand_ins` has torch forms of SGLang's Triton kernels.
"""
