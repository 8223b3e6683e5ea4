"""Stand-ins for the model kernels of `sgl_kernel`. None of them touches a pool or the request table."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(
    x, residual, weight, out, x_stride, residual_stride, out_stride, width, eps,
    ADD: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    value = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
    if ADD:
        value += tl.load(residual + row * residual_stride + column, inside, 0).to(tl.float32)
        tl.store(residual + row * residual_stride + column, value, inside)
    scale = tl.load(weight + column, inside, 0).to(tl.float32) + OFFSET
    tl.store(out + row * out_stride + column, value * tl.rsqrt(tl.sum(value * value) / width + eps) * scale, inside)


def _norm(offset, x, weight, eps=1e-6, out=None, **_):
    """Scales by `offset + weight`."""
    width = x.shape[-1]
    rows = x.reshape(-1, width)
    result = torch.empty(rows.shape, dtype=x.dtype, device=x.device)
    strides, block = (rows.stride(0), 0, width), triton.next_power_of_2(width)
    _rms_norm[(len(rows),)](rows, rows, weight, result, *strides, width, eps, False, offset, block)
    return result.view(x.shape) if out is None else out.copy_(result.view(x.shape))


def _add_and_norm(offset, x, residual, weight, eps=1e-6, **_):
    """In place: `residual` becomes the sum, and `x` its norm."""
    width, strides = x.shape[-1], (x.stride(0), residual.stride(0), x.stride(0))
    _rms_norm[(len(x),)](x, residual, weight, x, *strides, width, eps, True, offset, triton.next_power_of_2(width))


def _weak_reference(tensor):
    """A view that does not keep its memory alive, so that the parts of a prefill graph can share theirs."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


STAND_INS = {
    "rmsnorm": lambda *args, **kwargs: _norm(0, *args, **kwargs),
    "gemma_rmsnorm": lambda *args, **kwargs: _norm(1, *args, **kwargs),
    "fused_add_rmsnorm": lambda *args, **kwargs: _add_and_norm(0, *args, **kwargs),
    "gemma_fused_add_rmsnorm": lambda *args, **kwargs: _add_and_norm(1, *args, **kwargs),
    "is_arch_support_pdl": lambda: torch.cuda.get_device_capability()[0] >= 9,
    "weak_ref_tensor": _weak_reference,
}
