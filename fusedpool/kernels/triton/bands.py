"""The tables of SGLang's unified memory. Page 0 pads, and stands in for any page that a band does not have."""

import triton
import triton.language as tl

from fusedpool.kernels.ops import Band


@triton.jit
def or_padding(page: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    return tl.where((page > 0) & (page < num_pages), page, 0)


@triton.jit
def page_of(band: Band, ids: tl.tensor) -> tl.tensor:
    page = tl.load(band.to_physical + ids, or_padding(ids, band.num_virtual) > 0, other=0)
    return or_padding(page, band.num_physical)
