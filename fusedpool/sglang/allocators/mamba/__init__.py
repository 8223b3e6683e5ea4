"""SGLang's Mamba slots and ping-pong table, on a `StagingStatePool`.

SGLang keeps a tensor for each slot that a request holds, and writes it to the table as well. Here those tensors are
views of a kernel's result, which never change, and the table is the pool's own entries, which only kernels write.
"""
