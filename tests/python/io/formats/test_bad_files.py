"""Damaged, mistaken and hostile files."""

import bz2
import gzip
import io
import json
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest
import tensorsmith as ts
import torch
from format_samples import written
from support import ROOT, load_bytes, records_of, run_python, saved_by_torch, saved_by_us, zipped

STATE = {"first": torch.full((40,), 1.25), "second": torch.full((3_000_000,), 7, dtype=torch.uint8)}


MISTAKES = {
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "empty": b"",
    "blank": bytes(4096),
    "GGML": b"tjgg\3\0\0\0" + bytes(50),
    "ONNX": b"\x08\x07\x12\x07pytorch\x1a\x032.1",
    "compressed": gzip.compress(b"x"),
    'text that begins "Entry not found"': b"Entry not found",
    "JSON with no weight_map": b'{"error": "denied"}',
    'no checkpoint.*"archive/model.pt" is text': zipped({"model.pt": b"x"}),
    "only the pickle": records_of(saved_by_torch(STATE))["data.pkl"],
    "version 11.*upgrade": zipped({"data.pkl": b"N.", "version": b"11"}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_file_that_is_something_else_says_what(message, path):
    path.write_bytes(MISTAKES[message])
    with pytest.raises(ts.CheckpointError, match=f"model.pt.*{message}"):
        ts.load(path)


class Outsourcing(pickle.Pickler):
    def persistent_id(self, obj):
        return "elsewhere" if obj == "large" else None


def with_header(described):
    header = json.dumps(described).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


INTACT = {
    "text that begins .\\(The MIT": b"(The MIT License)\n" * 50,
    "text that begins .cat": b"cat\ndog\nBird\n" * 50,
    "JSON with no weight_map": b'{"line": 1}\n{"line": 2}\n',
    "refers to objects outside it": written(lambda file: Outsourcing(file).dump(["large"])),
    "too long": b"(lp0\nL" + b"9" * 5000 + b"L\na.",
    "compressed with gzip, is a GGML": gzip.compress(MISTAKES["GGML"]),
    "compressed with bz2, is blank": bz2.compress(bytes(1000)),
    "compressed with zstd, is text": b"\x28\xb5\x2f\xfd\x20\x01\x09\0\0x",
    "LZ4.*lz4 -d": b"\x04\x22\x4d\x18\x64\x40",
    "TensorFlow SavedModel": b"\x08\x01\x12\x90\x03\x0a",
    "split zip": b"PK\7\x08PK\3\4",
    "in no format": np.array([93, 768, 6, 6, 6, 32000], "<u4").tobytes(),  # as .lzma begins
    "HDF5": zipped({"model.weights.h5": b"\x89HDF\r\n\x1a\n"}),
    "zip archive with nothing in it": zipped({}),
    "no format that tensorsmith reads": np.array([0x3F120380] * 9, "<u4").tobytes(),
    'rules of safetensors: tensor "a" follows a gap': with_header(
        {"a": {"dtype": "U8", "shape": [1], "data_offsets": [7, 8]}}
    ),
    'entry "version" is not a tensor': with_header({"version": 1}),
}


@pytest.mark.parametrize("message", INTACT)
def test_an_intact_file_is_not_called_damaged(message, path):
    path.write_bytes(INTACT[message])
    with pytest.raises(ts.CheckpointError, match=message) as refusal:
        ts.load(path)
    assert not re.search("damaged|download|cut short", str(refusal.value).replace(str(path), ""))


@pytest.mark.parametrize(
    "content",
    [b"\x80\x02}\xff.", b"\x80\x02cdatetime\ndate\n)R.", gzip.compress(b"N.")[:10] + b"\7"],
    ids=["opcode", "call", "gzip"],  # A gzip header holds the time, and workers must agree on ids.
)
def test_damage_has_its_cause_apart_from_its_remedy(content):
    with pytest.raises(ts.CheckpointError, match="is damaged") as damaged:
        load_bytes(content)
    assert f"{damaged.value._damage}; download or copy the file again" == str(damaged.value)
    with pytest.raises(ts.CheckpointError) as other:
        load_bytes(MISTAKES["GGML"])
    assert other.value._damage is None


def test_a_zip_is_found_before_a_long_tail(path):
    path.write_bytes(saved_by_torch(torch.ones(2)) + bytes(200_000))
    with pytest.warns(UserWarning, match="200000 bytes after its checkpoint"):
        assert ts.load(path).tolist() == [1, 1]


@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_every_truncation_is_refused(format):
    state = {"a": torch.ones(5), "b": torch.arange(3)}
    content = (
        saved_by_us(state, format=format)
        if format == "safetensors"
        else saved_by_torch(state, legacy=format == "legacy")
    )
    for length in range(len(content)):
        with pytest.raises(ts.CheckpointError, match="<BytesIO>"):
            load_bytes(content[:length])


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("record", "position"), [("data/0", 3), ("data/1", 2_999_999), ("data.pkl", 13)]
)
def test_a_flipped_bit_names_the_file_and_the_record(record, position, mmap, device, path):
    content = bytearray(saved_by_torch(STATE))
    content[content.index(records_of(content)[record]) + position] ^= 1
    path.write_bytes(content)
    with pytest.raises(
        ts.CheckpointError, match=f"model.pt is damaged: record {record} has CRC-32"
    ):
        ts.load(path, device, mmap=mmap)
    assert len(ts.load(path, device, mmap=mmap, verify=False)) == 2


def test_a_file_that_shrinks_during_a_load(path):
    torch.save(STATE, path)
    with ts.open(path) as lazy:
        path.write_bytes(path.read_bytes()[:100_000])
        with pytest.raises(ts.CheckpointError, match="ended at byte 100000"):
            lazy["second"]


def test_a_legacy_storage_whose_count_disagrees():
    content = saved_by_torch(torch.ones(5), legacy=True)
    with pytest.raises(ts.CheckpointError, match="the size of storage"):
        load_bytes(content[:-28] + b"\4" + content[-27:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"QK\0", b"QK\1", "offset 1 reaches outside the 20 bytes of record data/0"),
        (b"K\1\x85", b"K\2\x85", "reaches outside"),
        (b"K\1\x85", b"J\xff\xff\xff\xff\x85", "negative"),
        (b"K\5\x85", b"\x8a\x08" + (2**62).to_bytes(8, "little") + b"\x85", "reaches outside"),
        (b"K\5t", b"K\6t", "record data/0 has 20 bytes where its pickle expects 24"),
        (b"X\1\0\0\x000", b"X\1\0\0\x009", "data/9 is missing"),
    ],
)
def test_a_pickle_that_disagrees_with_its_records(old, new, message):
    records = records_of(saved_by_torch(torch.ones(5)))
    assert old in records["data.pkl"]
    with pytest.raises(ts.CheckpointError, match=message):
        load_bytes(zipped(records | {"data.pkl": records["data.pkl"].replace(old, new)}))


def load_pickle(body):
    return load_bytes(zipped({"data.pkl": b"\x80\2" + body + b"."}))


def test_nothing_that_a_file_names_is_imported_or_called(tmp_path):
    marker = tmp_path / "ran"
    command = pickle.dumps(f"touch {marker}", 0)[:-1]
    for call in (
        b"cos\nsystem\n%b\x85R",
        b"(%bios\nsystem\n",
        b"(cos\nsystem\n%bo",
        b"cbuiltins\neval\n%b\x85\x81",
    ):
        assert type(load_pickle(call % command)) is ts.Opaque
    assert type(load_pickle(b"cthis\ns\n")) is ts.Opaque
    assert type(load_pickle(b"cbuiltins\ngetattr\ncbuiltins\ndict\nU\4copy\x86R)R")) is ts.Opaque
    assert not marker.exists()
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "target",
    [
        b"ctorch\nfloat32\n",
        b"ctensorsmith\nTensor\n",
        b"ctorch.serialization\n_get_layout\nU\7strided\x85R",
    ],
)
def test_a_pickle_cannot_alter_our_own_objects(target):
    with pytest.raises(ts.CheckpointError):
        load_pickle(target + b"N}U\5_nameU\1xs\x86b")
    assert (repr(ts.float32), repr(ts.strided)) == ("tensorsmith.float32", "tensorsmith.strided")


class Structure:
    """Pickles as a NumPy dtype of 8 bytes with these (dtype, offset) fields."""

    def __init__(self, **fields):
        self.fields = fields

    def __reduce__(self):
        state = 3, "|", None, tuple(self.fields), self.fields, 8, 1, 16
        return np.dtype, ("V8", False, True), state


class Array:
    def __init__(self, dtype, count, data):
        self.state = 1, (count,), dtype, False, data

    def __reduce__(self):
        return *np.ones(1).__reduce__()[:2], self.state


def body_of(value):
    return pickle.dumps(value, 2)[2:-1]


def doubled_dtype(times):
    dtype = np.dtype("i8")
    for _ in range(times):
        dtype = Structure(a=(dtype, 0), b=(dtype, 0))
    return dtype


DOUBLING = b"N" + b"2\x86" * 100
BOMBS = {
    "deep lists": b"]" * 100_000 + b"a" * 99_999,
    "a deep key built in shallow steps": b"(Nq\0" + b"h\0\x85q\0" * 50_000 + b"}h\0Nsl",
    "a key that doubles": b"}" + DOUBLING + b"Ns",
    "a set member that doubles": b"c__builtin__\nset\n]" + DOUBLING + b"a\x85R",
    "colliding keys": b"(" + b"".join(b"L%dL\nN" % (k * (2**61 - 1)) for k in range(20_000)) + b"d",
    "one string copied often": b"X\0\0\1\0"
    + b"x" * 65536
    + b"U\6latin1\x86q\0c_codecs\nencode\nq\1("
    + b"h\1h\0R" * 20_000
    + b"l",
    "a huge length": b"\x8e" + (2**60).to_bytes(8, "little"),
    "a huge array": body_of(Array(np.dtype("f8"), 2**31 - 1, bytes(8))),
    "a huge array of empty items": body_of(Array(np.dtype([]), 2**60, b"")),
    "a dtype that doubles": body_of(doubled_dtype(60)),
    "fields that overlap in many items": body_of(Array(doubled_dtype(14), 5000, bytes(40_000))),
    "a field far outside its item": body_of(
        Array(Structure(a=(np.dtype("i4"), 2**31 - 1)), 1, bytes(8))
    ),
    "a time unit of no length": body_of(np.dtype("M8[7s]")).replace(b"K\7", b"K\0"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused(name):
    with pytest.raises(ts.CheckpointError):
        load_pickle(BOMBS[name])


@pytest.mark.parametrize("value", [np.str_("Q"), np.array(["Q"]), np.array([("Q", 1)], "U1,i1")])
def test_a_numpy_string_with_no_such_character(value):
    with pytest.raises(ts.CheckpointError, match="not a character"):
        load_pickle(pickle.dumps(value, 3)[2:-1].replace(b"Q\0\0\0", b"Q\0\0\7"))


def test_expanded_indices_are_not_left_for_torch_to_walk():
    count = 2**40
    indices, values = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1)
    parts = indices.expand(1, count), values.expand(count), torch.Size([1])
    content = saved_by_torch(torch.sparse_coo_tensor(*parts, check_invariants=False))
    assert load_bytes(content).values.shape == (count,)
    with pytest.raises(ts.CheckpointError, match="max_expansion"):
        load_bytes(content, framework="torch")


def test_harmless_extremes_load_cheaply():
    assert load_pickle(body_of(Array(doubled_dtype(2), 1, b"\7" + bytes(7))))["b"]["a"] == 7
    assert load_pickle(b"K\7r\xff\xff\xff\x7f") == 7
    assert type(load_pickle(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R")) is ts.Opaque
    assert len(load_pickle(DOUBLING)) == 2


def test_names_that_double_are_refused_by_open():
    nested = torch.ones(1)
    for _ in range(60):
        nested = [nested, nested]
    with pytest.raises(ts.CheckpointError, match="max_expansion"):
        ts.open(io.BytesIO(saved_by_torch(nested)))


def test_limits_are_stated_and_adjustable(monkeypatch):
    inflating = zipped(
        records_of(saved_by_torch("x" * 3_000_000)), compression=zipfile.ZIP_DEFLATED
    )
    deep = zipped({"data.pkl": b"]" * 250 + b"a" * 249 + b"."})
    for content, limit in ((inflating, "max_inflation"), (deep, "max_depth")):
        with pytest.raises(ts.CheckpointError, match=f"tensorsmith.limits.{limit}"):
            load_bytes(content)
        monkeypatch.setattr(ts.limits, limit, 2000)
        assert load_bytes(content)


@pytest.mark.parametrize("protocol", [2, 5])
def test_ordinary_files_pass_the_default_limits(protocol):
    state = {
        "buffer": np.zeros(10**6),
        "ones": np.ones(10**6, "f4"),
        "mask": torch.ones(2048, 2048).tril(),
    }
    records = records_of(saved_by_torch(state, pickle_protocol=protocol))
    loaded = load_bytes(zipped(records, compression=zipfile.ZIP_DEFLATED))
    assert [float(value.sum()) for value in loaded.values()] == [0, 10**6, 2048 * 2049 / 2]
    nested = b"ccollections\nOrderedDict\n)RK\0" * 230 + b"N" + b"s" * 230
    assert list(load_pickle(nested)) == [0]


def test_only_arrays_may_inflate_a_pickle_so_far():
    lists = zipped({"data.pkl": b"]" * 20_000_000 + b"."}, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ts.CheckpointError, match="max_inflation"):
        load_bytes(lists)


def test_inflation_is_checked_before_memory_is_taken():
    content = zipped(
        records_of(saved_by_torch(torch.zeros(300 << 20, dtype=torch.uint8))),
        compression=zipfile.ZIP_DEFLATED,
    )
    ts.cpu.reset_peak_memory_stats()
    with pytest.raises(ts.CheckpointError, match="max_inflation"):
        load_bytes(content)
    assert ts.cpu.max_memory_allocated() - ts.cpu.memory_allocated() < 1 << 20


def test_seeded_mutations_give_a_result_or_a_checkpoint_error():
    assert "refused" in run_python(
        "import fuzzing; fuzzing.mutate(3000)", cwd=ROOT / "tests/python"
    )


def test_a_costly_value_in_any_place_gives_a_result_or_a_checkpoint_error():
    outcomes = run_python(
        "import substitution; substitution.try_everywhere()", cwd=ROOT / "tests/python"
    )
    assert "refused" in outcomes
    assert "loaded" in outcomes
