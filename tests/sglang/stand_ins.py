"""Plain-torch stand-ins for the native calls that n-gram drafting and the hierarchical cache make. None allocates."""

import ctypes

import torch

from fusedpool.bench.scheduler.stand_ins import assign_req_to_token_pool

assign_req_to_token_pool_cpu = assign_req_to_token_pool  # the same arguments as the Triton kernel


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + target * size, row, size)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, width):
    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        slots[offset : offset + end - start] = table[row, start:end]
        offset += end - start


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


def _parents(scratch, count, num_drafts):
    """For each request, each draft's parent, from its first child and next sibling. With no tree they form a chain."""
    parents = torch.arange(-1, num_drafts - 1).repeat(count, 1)
    for req in range(0 if scratch["retrieve_next_token"] is None else count):
        for node, child in enumerate(scratch["retrieve_next_token"][req].tolist()):
            while child >= 0:
                parents[req, child], child = node, int(scratch["retrieve_next_sibling"][req, child])
    return parents


def verify_conv(x, states, weights, bias, activation, *, conv_state_indices, **scratch):
    """`x` is [requests, channels, drafts]. Each draft's window goes to scratch, and no slot changes."""
    count, _, num_drafts = x.shape
    verify_conv.parents = parents = _parents(scratch, count, num_drafts)
    kept, rows = scratch["intermediate_conv_window"], scratch["intermediate_state_indices"].long()
    windows, out = [], torch.empty_like(x)
    for step in range(num_drafts):
        before = torch.stack(windows)[parents[:, step], range(count)] if step else states[conv_state_indices.long()]
        window = torch.cat([before.to(x.dtype), x[..., step, None]], 2)
        out[..., step] = (window * weights).sum(-1) + (0 if bias is None else bias)
        windows.append(window[..., 1:])
        kept[rows, step] = windows[-1].to(kept.dtype)
    return (torch.nn.functional.silu(out) if activation else out).transpose(1, 2).contiguous().transpose(1, 2)


def verify_delta(kernel, A_log, dt_bias, q, k, v, a, b, *, ssm_states, cache_indices, cache_steps, **scratch):
    """The same for the recurrent state, as one decode for each draft."""
    from sgl_cpu_shim import _delta_update

    count, out, kept = q.shape[1] // cache_steps, torch.empty_like(v), scratch["intermediate_states_buffer"]
    rows, places = scratch["intermediate_state_indices"][:count].long(), torch.arange(count + 1)
    for step in range(cache_steps):
        states = kept[rows, verify_conv.parents[:, step]] if step else ssm_states[cache_indices[:count].long()]
        at = slice(step, None, cache_steps)
        out[:, at] = _delta_update(
            A_log, dt_bias, q[:, at], k[:, at], v[:, at], a[at], b[at], states, places[:-1], places
        )
        kept[rows, step] = states
    return out


def scatter_states(target, scratch, slots, steps, rows=None):
    """An accepted draft's state goes to its slot. Like some of SGLang's kernels, it takes any slot on trust."""
    for place, (slot, step) in enumerate(zip(slots.tolist(), steps.tolist(), strict=False)):
        if step >= 0:
            assert slot >= 0
            target[:, slot] = scratch[:, place if rows is None else rows[place], step]


def install_kernels():
    """Call before SGLang is imported, since it binds these names then."""
    import sgl_cpu_shim

    sgl_cpu_shim.KERNELS.update({name: kernel for name, kernel in globals().items() if name.endswith("_cpu")})


def _verify_states_in_torch():
    from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
    from sglang.srt.layers.attention.linear import gdn_backend
    from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

    decode_conv = gdn_backend.causal_conv1d_update
    gdn_backend.causal_conv1d_update = lambda x, *args, **kwargs: (verify_conv if x.ndim == 3 else decode_conv)(
        x, *args, **kwargs
    )
    TritonGDNKernel.target_verify = verify_delta
    scatter.fused_mamba_state_scatter_with_mask = scatter.fused_conv_window_scatter_with_mask = scatter_states
    scatter._conv_multi_eligible = lambda pairs: False


def install_for(server):
    if server.get("speculative_algorithm"):
        from sglang.kernels.ops.speculative import reconstruct_tree
        from sglang.srt.speculative import ngram_worker

        ngram_worker._is_cpu = False  # Its mask for CPUs is too short for Triton attention, the only one that verifies.
        reconstruct_tree.reconstruct_indices_from_tree_mask = reconstruct_tree.reconstruct_indices_from_tree_mask_triton
        _verify_states_in_torch()
    if server.get("enable_hierarchical_cache") or server.get("disaggregation_decode_retraction_backup") == "host_pool":
        from sglang.srt.mem_cache.pool_host import common, mamba, mha

        common._cuda_host_register = common._cuda_host_unregister = lambda *args, **kwargs: None
        mha.transfer_kv_direct = transfer_kv_direct
        for pool in (mha, mamba):
            pool.transfer_kv_all_layer_direct_lf_pf = transfer_kv_all_layer_direct_lf_pf
            pool.transfer_kv_per_layer_direct_pf_lf = transfer_kv_per_layer_direct_pf_lf
    if server.get("hicache_storage_backend"):
        mha.MHATokenToKVPoolHost.get_dummy_flat_data_page = lambda pool: torch.zeros(  # Its own is pinned.
            2 * pool.layer_num * pool.page_size * pool.head_num * pool.head_dim, dtype=pool.dtype
        )
