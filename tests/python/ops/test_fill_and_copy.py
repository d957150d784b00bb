"""Faults that were reported against PyTorch's Apple back end, and the choice of how to write."""

import pytest
import tensorsmith as ts


@pytest.mark.parametrize(
    ("write", "value"),
    [(lambda t: t.zero_(), 0), (lambda t: t.fill_(0), 0), (lambda t: t.fill_(2), 2)],
)
def test_writing_one_element_leaves_its_neighbours(write, value, device):
    b = ts.ones(3, device=device)
    write(b[1])
    assert b.tolist() == [1, value, 1]


def test_zeroing_the_middle_third_of_a_bias(device):
    bias = ts.ones(288, device=device)
    bias[96:192].zero_()
    assert bias.tolist() == [1] * 96 + [0] * 96 + [1] * 96


def test_filling_column_by_column(device):
    row = ts.ones(1, 10, device=device)
    for column in range(10):
        row[:, column] = 0
        assert row.tolist() == [[0] * (column + 1) + [1] * (9 - column)]


@pytest.mark.parametrize("offset", range(1, 8))
def test_a_byte_fill_from_an_odd_offset(offset, device):
    flags = ts.zeros(32, dtype=ts.bool, device=device)
    flags[offset:].fill_(True)
    assert flags.tolist() == [False] * offset + [True] * (32 - offset)


def test_downloads_that_cast_or_move_one_byte(device):
    source = ts.arange(8.0, device=device)
    halves, doubles = ts.full((10,), 7.0, dtype=ts.float16), ts.full((8,), 7.0, dtype=ts.float64)
    halves[2:].copy_(source)
    assert (halves.tolist(), doubles.copy_(source).tolist()) == ([7, 7, *range(8)], list(range(8)))
    assert source.tolist() == list(range(8))
    flags = ts.zeros(3, dtype=ts.bool)
    flags[1].copy_(ts.ones(3, dtype=ts.bool, device=device)[1])
    assert flags.tolist() == [False, True, False]


def ways_used(device, work):
    before = getattr(ts, device).counters()
    work()
    after = getattr(ts, device).counters()
    return [way for way in after if way.endswith(("fills", "copies")) and after[way] > before[way]]


def test_a_byte_fill_needs_a_dense_range_of_one_repeated_byte(device):
    floats, integers = ts.empty(4, 8, device=device), ts.empty(4, 8, dtype=ts.int32, device=device)
    by_bytes = [floats.zero_, floats.T.zero_, floats[1:3].zero_, lambda: integers.fill_(-1)]
    by_kernel = [floats[:, 1:].zero_, lambda: floats.fill_(-0.0), lambda: integers.fill_(1)]
    (by_kernel if device == "mps" else by_bytes).append(integers.view(ts.uint8)[0, 1:].zero_)
    assert [ways_used(device, work) for work in by_bytes] == [["byte_fills"]] * len(by_bytes)
    assert [ways_used(device, work) for work in by_kernel] == [["kernel_fills"]] * len(by_kernel)
    assert ways_used(device, floats.T.clone) == ["byte_copies"]
    assert ways_used(device, floats.T.contiguous) == ["kernel_copies"]


MISTAKES = [
    (lambda t: t[2], IndexError, "2.*size 2"),
    (lambda t: t[0, -4], IndexError, "-4.*size 3"),
    (lambda t: t[0, 0, 0], IndexError, "3.*2"),
    (lambda t: t[2**70], IndexError, "index"),
    (lambda t: t[[0]], IndexError, "index_select"),
    (lambda t: t[True], IndexError, "bool"),
    (lambda t: t[::-1], ValueError, "-1"),
    (lambda t: t.narrow(1, 2, 2), IndexError, "2.*3"),
    (lambda t: t.transpose(0, 2), IndexError, "-2 to 1"),
    (lambda t: t.permute(0, 0), ValueError, "twice"),
    (lambda t: t.view(4), ValueError, r"\[4\].*6|6.*\[4\]"),
    (lambda t: t.T.view(6), ValueError, "reshape"),
    (lambda t: t.expand(4, 3), ValueError, r"\[4, 3\]"),
    (lambda t: t.as_strided((7,), (1,)), IndexError, "7"),
    (lambda t: t.as_strided((2**62, 8), (8, 1)), ValueError, "too large"),
    (lambda t: t.fill_(128), ValueError, "128.*int8, -128 to 127"),
    (lambda t: t.fill_(float("nan")), ValueError, "nan"),
    (lambda t: t.fill_(t), TypeError, "one number"),
    (lambda t: t.size(2), IndexError, r"2.*\[2, 3\]"),
    (lambda t: ts.Tensor(3), TypeError, "not a size"),
    (lambda t: t.fill_(1j), ValueError, "imaginary"),
    (lambda t: t.copy_(ts.ones(2)), ValueError, r"\[2\].*\[2, 3\]"),
    (lambda t: t.copy_(ts.ones(3, device="meta")), ValueError, "meta"),
    (lambda t: t[0].expand(2, 3).copy_(t), ValueError, "overlaps itself"),
    (lambda t: t.as_strided((2, 2), (1, 1)).copy_(ts.ones(2)), ValueError, "overlaps itself"),
    (lambda t: t.to("cuda:63"), ts.DeviceUnavailableError, "cuda:63"),
    (lambda t: t.to("gpu"), ValueError, "gpu"),
    (lambda t: t.to(ts.bits8), TypeError, "bits8"),
    (lambda t: t.item(), ValueError, "6 elements"),
    (lambda t: ts.cat([t, t.T]), ValueError, r"\[3, 2\]"),
    (lambda t: ts.zeros(-1), ValueError, "-1"),
    (lambda t: ts.empty(2**60, dtype=ts.int8, device=t.device), ts.OutOfMemoryError, "1.00 EiB"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_a_mistake_gives_its_figures_and_changes_nothing(mistake, error, message, device):
    tensor = ts.arange(6, dtype=ts.int8, device=device).view(2, 3)
    with pytest.raises(error, match=message):
        mistake(tensor)
    assert tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_view_that_overlaps_itself_can_be_filled(device):
    base = ts.zeros(5, device=device)
    base[1:3].expand(4, 2).fill_(3)
    assert base.tolist() == [0, 3, 3, 0, 0]
