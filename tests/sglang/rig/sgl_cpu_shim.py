"""Test-only shims that let SGLang 1.0.1 run on a plain CPU (no sgl_kernel, no AMX).

Loaded in every process of the venv (spawned schedulers too) by sgl_cpu_shim.pth.
Lazy: nothing is imported until the module to be patched is.
"""

import importlib.abc
import importlib.util
import sys

from empty_packages import EmptyPackages  # fusedpool's file, which install.sh copies beside this one

PRE, POST, _keep = {}, {}, []


def pre(name):
    return lambda f: PRE.setdefault(name, f)


def post(name):
    return lambda f: POST.setdefault(name, f)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in PRE and name not in POST:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        run = spec.loader.exec_module

        def exec_module(mod):
            if name in PRE:
                PRE[name]()
            run(mod)
            if name in POST:
                POST[name](mod)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())


@pre("torchvision._meta_registrations")
def _():
    # PyPI torchvision's _C is linked to CUDA torch and does not load beside torch+cpu.
    import torch

    lib = torch.library.Library("torchvision", "FRAGMENT")
    _keep.append(lib)
    for op in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, op):
            lib.define(f"{op}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


KERNELS = {}  # stand-ins for `sgl_kernel`, by name
sys.meta_path.append(EmptyPackages(["sgl_kernel"], KERNELS.get))


# ---- Gated DeltaNet (Qwen3-Next): plain torch versions of 5 sgl_kernel CPU ops ----
def _conv_fn(x, w, bias, *, activation, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    import torch

    out, q = torch.empty_like(x), query_start_loc.tolist()
    for i, slot in enumerate(cache_indices.tolist()):
        s = conv_states[slot].to(x.dtype)
        z = torch.cat([s if has_initial_state[i] else torch.zeros_like(s), x[:, q[i] : q[i + 1]]], 1)
        y = (z.unfold(1, w.shape[1], 1) * w[:, None]).sum(-1) + (0 if bias is None else bias[:, None])
        out[:, q[i] : q[i + 1]] = torch.nn.functional.silu(y) if activation else y
        conv_states[slot] = z[:, -s.shape[1] :]
    return out


def _conv_update(x, states, w, bias, activation, conv_state_indices):
    import torch

    n = len(x)
    return _conv_fn(
        x.T,
        w,
        bias,
        activation=activation,
        conv_states=states,
        has_initial_state=[True] * n,
        cache_indices=conv_state_indices,
        query_start_loc=torch.arange(n + 1),
    ).T.contiguous()


def _gating(A_log, a, b, dt_bias):
    import torch

    return (-A_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


def _delta(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    import torch

    def l2(t):
        t = t[0].float().repeat_interleave(v.shape[2] // t.shape[2], 1)
        return t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    q, k, out, h, cu = l2(q) * q.shape[-1] ** -0.5, l2(k), torch.empty_like(v), [], cu_seqlens.tolist()
    for i, slot in enumerate(initial_state_indices.tolist()):
        S = initial_state[slot].float().clone()  # [heads, V, K]
        for t in range(cu[i], cu[i + 1]):
            if (t - cu[i]) % 64 == 0:
                h.append(S)
            S = S * g[0, t].exp()[:, None, None]
            d = (v[0, t] - (S * k[t][:, None]).sum(-1)) * beta[0, t][:, None]
            S = S + d[..., None] * k[t][:, None]
            out[0, t] = (S * q[t][:, None]).sum(-1)
        initial_state[slot] = S
    return out, None, torch.stack(h)[None]


def _delta_update(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    return _delta(q, k, v, *_gating(A_log, a, b, dt_bias), initial_state_source, cu_seqlens, initial_state_indices)[0]


KERNELS.update(causal_conv1d_fn_cpu=_conv_fn, causal_conv1d_update_cpu=_conv_update, chunk_gated_delta_rule_cpu=_delta)


@pre("sglang.srt.layers.attention.linear.kernels.gdn_triton")
def _():
    import torch

    torch.ops.sgl_kernel.fused_gdn_gating_cpu = _gating
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = _delta_update


@post("sglang.kernels.ops.elementwise.elementwise")
def _(m):
    # In Triton's interpreter this takes a program per token, and most of a run's time.
    def add_shared_expert(hidden, gate_weight, shared, out):
        out += (hidden @ gate_weight).sigmoid()[:, None] * shared

    m.fused_gate_sigmoid_mul_add = add_shared_expert


@post("sglang.srt.arg_groups.mamba_hook")
def _(m):
    # SGLang allows extra_buffer[_lazy] on GPUs only; its snapshot kernels run here under TRITON_INTERPRET=1.
    m._platform_supports_mamba_cache_extra_buffer = lambda: True


@post("sglang.srt.layers.attention.torch_native_backend")
def _(m):
    # Upstream bug: SWA layers are written at SWA slots but read at FULL slots. Translate the read table.
    cls = m.TorchNativeAttnBackend
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        original = getattr(cls, name)

        def run(self, q, o, k, v, table, *a, _orig=original, **kw):
            if self.use_sliding_window_kv_pool and kw.get("sliding_window_size") is not None:
                table = self.runner_ids.ids_in(m.IdSpaceKind.SLIDING_WINDOW, table.flatten().long()).view(table.shape)
            return _orig(self, q, o, k, v, table, *a, **kw)

        setattr(cls, name, run)


@post("sglang.srt.managers.schedule_batch")
def _(m):
    # prepare_for_decode pins the Mamba track mask unconditionally; there is nothing to pin to on CPU.
    m.torch.Tensor.pin_memory = lambda self, *a, **k: self


@pre("sglang.benchmark.datasets.mmmu")
def _():
    # sglang.test.test_utils imports HF `datasets` (pyarrow, pandas) for one unused name.
    if importlib.util.find_spec("datasets") is None:
        sys.modules["datasets"] = type(sys)("datasets")
        sys.modules["datasets"].load_dataset = None
        POST["sglang.benchmark.datasets.mmmu"] = lambda m: sys.modules.pop("datasets")


@post("sglang.srt.kv_canary.runner.canary_manager")
def _(m):
    m.create_device_stream = lambda device: m.torch.cpu.Stream()  # torch.cpu.Stream takes no device=


@post("sglang.srt.platforms.cpu")
def _(m):
    # SHIM_TRITON=1 (with TRITON_INTERPRET=1): take the GPU allocator paths, Triton kernels and fused decode write.
    import os

    if os.environ.get("SHIM_TRITON") == "1":
        m.CpuSRTPlatform.capabilities = m.PlatformCapabilities(graph_capture=True, supports_triton=True)


@post("sglang.srt.kv_canary.runner.future_tensor")
def _(m):
    # The canary's device-to-host copy asks for pinned memory, which CPU torch lacks.
    empty = m.torch.empty
    m.torch.empty = lambda *a, pin_memory=False, **k: empty(*a, **k)
