"""Plain-torch stand-ins for the native calls that n-gram drafting and the hierarchical cache make. None allocates."""

import ctypes

import torch


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + target * size, row, size)


def _spans(rows, table, starts, ends, slots):
    """Each row's range of the table, beside its part of `slots`."""
    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        yield table[row, start:end], slots[offset : offset + end - start]
        offset += end - start


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, width):
    for cells, part in _spans(rows, table, starts, ends, slots):
        cells.copy_(part)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, width):
    for cells, part in _spans(rows, table, starts, ends, slots):
        part.copy_(cells)


def fill_bonus_tokens_cpu(accepted, lengths, out, stride):
    out.copy_(accepted.reshape(-1, stride)[torch.arange(len(lengths)), lengths.long() - 1])


def fill_accept_out_cache_loc_cpu(accept_index, slots, out):
    kept = accept_index[accept_index >= 0].long()
    out[: len(kept)] = slots[kept]


def verify_tree_greedy_cpu(
    *, predicts, accept_index, accept_token_num, candidates, retrive_index, retrive_next_token, retrive_next_sibling,
    target_predict,
):  # fmt: skip
    wanted = target_predict.flatten()
    for req, places in enumerate(retrive_index.tolist()):
        path, child = [0], int(retrive_next_token[req, 0])
        while child >= 0 and len(path) < accept_index.shape[1]:
            if candidates[req, child] == wanted[places[path[-1]]]:
                path.append(child)
                child = int(retrive_next_token[req, child])
            else:
                child = int(retrive_next_sibling[req, child])
        for depth, node in enumerate(path):
            accept_index[req, depth] = places[node]
            predicts[places[node]] = wanted[places[node]]
        accept_token_num[req] = len(path) - 1


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """To host buffers of [pages, layers, page size, ...]. The sources are each buffer's layers in turn."""
    layers = iter(src_ptrs)
    for host in dst_ptrs:
        for layer in range(host.shape[1]):
            host[dst_indices // page_size, layer, dst_indices % page_size] = next(layers)[src_indices]


def transfer_kv_per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def install_kernels():
    """Call before SGLang is imported, since it binds these names then."""
    import sgl_cpu_shim

    sgl_cpu_shim.KERNELS.update({name: kernel for name, kernel in globals().items() if name.endswith("_cpu")})


def install_for(server):
    if server.get("speculative_algorithm"):
        from sglang.kernels.ops.speculative import reconstruct_tree
        from sglang.srt.speculative import ngram_worker

        ngram_worker._is_cpu = False  # Its mask for CPUs is too short for Triton attention, the only one that verifies.
        reconstruct_tree.reconstruct_indices_from_tree_mask = reconstruct_tree.reconstruct_indices_from_tree_mask_triton
    if server.get("enable_hierarchical_cache"):
        from sglang.srt.mem_cache.pool_host import common, mamba, mha

        common._cuda_host_register = common._cuda_host_unregister = lambda *args, **kwargs: None
        mha.transfer_kv_direct = transfer_kv_direct
        for pool in (mha, mamba):
            pool.transfer_kv_all_layer_direct_lf_pf = transfer_kv_all_layer_direct_lf_pf
            pool.transfer_kv_per_layer_direct_pf_lf = transfer_kv_per_layer_direct_pf_lf
    if server.get("hicache_storage_backend"):
        import torch

        mha.MHATokenToKVPoolHost.get_dummy_flat_data_page = lambda pool: torch.zeros(  # Its own is pinned.
            2 * pool.layer_num * pool.page_size * pool.head_num * pool.head_dim, dtype=pool.dtype
        )
