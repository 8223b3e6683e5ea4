import mmap

import pytest
import torch

from fusedpool import count_mismatches, fill_slots
from tests.rig.targets import COMPILED, CPU, DEVICE, REFERENCE, params

DTYPES = [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int64]
VIEWS = {
    "contiguous": lambda base: base,
    "strided": lambda base: base[::2, 1:, ::2, 1:4],
    "permuted": lambda base: base.permute(1, 0, 3, 2)[..., :2],
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("view", VIEWS)
def test_fill_slots_writes_in_place_where_indexed_fill_does_not(rig, view, dim):
    bases = [rig.place(torch.zeros(8, 5, 3, 5, dtype=dtype)) for dtype in DTYPES]
    buffers, slots = [VIEWS[view](base) for base in bases], rig.tensor([3, 1], torch.int32)
    for buffer in buffers:
        buffer[(slice(None),) * dim + (slots,)].fill_(7)
    assert not any(base.float().any() for base in bases)
    per_slot = buffers[0].numel() // buffers[0].shape[dim]
    assert count_mismatches(buffers, slots, 7, dim, backend=rig.backend) == 2 * per_slot * len(DTYPES)

    fill_slots(buffers, slots, 7, dim, backend=rig.backend)
    expected = torch.zeros(8, 5, 3, 5)
    VIEWS[view](expected).index_fill_(dim, torch.tensor([3, 1]), 7)
    assert all(torch.equal(base.cpu().float(), expected) for base in bases)
    found = count_mismatches(buffers, slots, 7, dim, backend=rig.backend)
    assert (found.shape, found.dtype, found.device, found.item()) == ((), torch.int64, rig.device, 0)


@pytest.mark.parametrize("rig", params([REFERENCE, *COMPILED]), indirect=True)
def test_each_slot_can_have_its_own_marker(rig):
    buffers = [rig.place(torch.zeros(300, dtype=torch.int32)), rig.place(torch.zeros(300, 2, dtype=torch.float16))]
    slots, markers = rig.place(torch.arange(299, 0, -2)), rig.place(torch.arange(1, 301, dtype=torch.int32))[::2]
    fill_slots(buffers, slots, markers, backend=rig.backend)
    assert all(torch.equal(buffer.view(300, -1)[slots, -1].int(), markers) for buffer in buffers)
    assert not any(buffer[::2].any() for buffer in buffers)
    buffers[0][7], buffers[1][299, 1] = -1, -1
    assert count_mismatches(buffers, slots, markers, backend=rig.backend) == 2


def test_padding_slots_never_wrap_round_to_the_last_row(rig):
    buffer, slots = rig.place(torch.zeros(4, 2)), rig.tensor([1, 2, -1, -1])
    fill_slots(buffer, slots, 1.5, backend=rig.backend)
    assert buffer.tolist() == [[0, 0], [1.5, 1.5], [1.5, 1.5], [0, 0]]
    assert count_mismatches(buffer, slots, 1.5, backend=rig.backend) == 0


def test_a_slot_past_the_buffer_is_never_written_and_mismatches(rig):
    backing, slots = rig.place(torch.zeros(6, 3)), rig.tensor([4, 2**40])
    fill_slots(backing[:4], slots, 1, backend=rig.backend)
    assert not backing.any()
    assert count_mismatches(backing[:4], slots, 0, backend=rig.backend) == 6


@pytest.mark.parametrize("rig", params([REFERENCE, CPU, *DEVICE]), indirect=True)
def test_offsets_past_32_bits_land(rig):
    rows, width = 7769, 276_480
    if rig.device.type == "cpu":  # Untouched pages of a mapping cost nothing.
        buffer = torch.frombuffer(mmap.mmap(-1, rows * width * 2), dtype=torch.int16).view(rows, width)
    else:
        buffer = torch.zeros(rows, width, dtype=torch.int16, device=rig.device)
    columns = buffer[:, :: width // 8] if rig.target.slow else buffer
    slots = rig.tensor([7767, 7768], torch.int32)
    fill_slots(columns, slots, rig.tensor([3, 4], torch.int16), backend=rig.backend)
    assert [columns[row].unique().tolist() for row in (0, 7766, 7767, 7768)] == [[0], [0], [3], [4]]
    assert count_mismatches(columns, slots, 4, backend=rig.backend) == columns.shape[1]


def test_markers_compare_bit_for_bit():
    buffer, slots = torch.zeros(2, 3), torch.tensor([1])
    assert [count_mismatches(buffer, slots, zero).item() for zero in (0.0, -0.0)] == [0, 3]
    fill_slots(buffer, slots, float("nan"))
    assert count_mismatches(buffer, slots, float("nan")) == 0


def test_a_buffer_at_a_remembered_address_is_described_afresh():
    base, slots = torch.zeros(4, 4, dtype=torch.int32), torch.tensor([1])
    views = [base, base[:, :2], base.T, base.view(torch.float32)]
    for marker, view in enumerate(views, 1):
        base.zero_()
        fill_slots(view, slots, marker)
        assert view[1].tolist() == [marker] * view.shape[1] and base.count_nonzero() == view.shape[1]


def test_nothing_to_mark_is_fine():
    for buffers, slots in [([], [1]), ([torch.ones(2, 0)], [1]), ([torch.ones(2)], [])]:
        fill_slots(buffers, torch.tensor(slots), 5)
        assert count_mismatches(buffers, torch.tensor(slots), 6) == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"marker": 300}, ValueError, "marker 300 does not fit in torch.uint8"),
        ({"marker": torch.ones(3)}, ValueError, "3 values for 2 slots"),
        ({"marker": "1"}, TypeError, "a number or a tensor"),
        ({"dim": 2}, ValueError, r"shape \[4, 2\] has no dimension 2"),
        ({"slots": [0]}, TypeError, "slots must be a tensor"),
        ({"extra": torch.zeros(4, device="meta")}, ValueError, "must be on cpu, not on meta"),
        ({"extra": torch.zeros(4, dtype=torch.complex128)}, TypeError, "up to 8 bytes"),
    ],
)
def test_a_wrong_marker_call_writes_no_buffer(changes, error, message):
    buffer = torch.zeros(4, 2, dtype=torch.uint8)
    arguments = {"slots": torch.tensor([0, 1]), "marker": 1} | changes
    with pytest.raises(error, match=message):
        fill_slots([buffer, arguments.pop("extra", buffer)], **arguments)
    assert not buffer.any()


def test_a_marker_with_a_lazy_sign_is_written_with_it():
    buffer = torch.zeros(2)
    fill_slots(buffer, torch.tensor([1]), torch.tensor([1 + 2j]).conj().imag)
    assert buffer.tolist() == [0, -2]
