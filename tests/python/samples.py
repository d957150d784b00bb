"""Values, classes and files that several subjects test with."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import struct
import tarfile

import numpy as np
import tensorsmith as ts
import torch

LEGACY_DTYPES = """
    float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128
""".split()
NEWER_DTYPES = """
    uint16 uint32 uint64 complex32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz
    float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16 bits1x8 bits2x4 bits4x2
""".split()


STANDARD_VALUES = [
    b"",
    bytearray(b"ab\xff"),
    frozenset({1, (2, 3)}),
    range(1, 9, 2),
    slice(1, None),
    2**200,
    "\udc80é",
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], 5),
    argparse.Namespace(lr=0.1, nested=argparse.Namespace(a=None)),
    pathlib.Path("/a/b"),
    pathlib.PureWindowsPath("c:/x"),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
    datetime.date(2020, 1, 2),
    decimal.Decimal("1.5"),
    np.float64(1.5),
    np.int8(-3),
    np.bool_(True),
    np.str_("é"),
    np.datetime64("2020-01-02"),
    np.dtype("float16"),
    np.arange(6.0).reshape(2, 3),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.zeros((0, 2)),
    np.array(["a", "bc"]),
    np.array([{"a": 1}, None]),
    np.array([(1, 2.5)], "i4,f8"),
    np.array(7),
]


def special_tensors():
    dense = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, -3]])
    scales = torch.tensor([0.1, 0.2], dtype=torch.float64), torch.tensor([1, 2])
    pieces = [torch.ones(2, 3), torch.zeros(1, 3)]
    return {
        "coo": (dense.to_sparse(), ts.SparseTensor),
        "csr": (dense.to_sparse_csr(), ts.SparseTensor),
        "bsc": (dense.to_sparse_bsc((1, 2)), ts.SparseTensor),
        "qint8": (torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8).t(), ts.QuantizedTensor),
        "packed": (
            torch.quantize_per_tensor(dense.abs(), 0.5, 0, torch.quint4x2),
            ts.QuantizedTensor,
        ),
        "channels": (
            torch.quantize_per_channel(dense, *scales, 0, torch.quint8),
            ts.QuantizedTensor,
        ),
        "nested": (torch.nested.nested_tensor(pieces), ts.NestedTensor),
        "jagged": (torch.nested.nested_tensor(pieces, layout=torch.jagged), ts.NestedTensor),
    }


@dataclasses.dataclass
class Config:
    name: str
    weights: object = None

    class Inner:
        pass


class Colour(enum.Enum):
    RED = 1


class AttributeDict(dict):
    pass


class Stack(list):
    pass


class Slotted:
    __slots__ = ("value",)


class Keywords:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


class Tagged(torch.Tensor):
    pass


def zoo():
    mapping, slotted = AttributeDict(lr=0.1), Slotted()
    mapping.frozen, slotted.value = True, 5
    config = Config("net", np.arange(3))
    config.itself = config
    return [
        config,
        Colour.RED,
        mapping,
        Stack([1, 2]),
        slotted,
        Keywords(size=4),
        Config.Inner,
        torch.nn.functional.silu,
    ]


class Remote:
    def __init__(self, function, data):
        self.reduced = function, (data, torch.bfloat16, "xla:0", False)

    def __reduce__(self):
        return self.reduced


def tar_checkpoint():
    """As PyTorch 0.1 wrote them: a storage, a view of it, and a tensor of each."""

    class Ids(pickle.Pickler):
        def persistent_id(self, obj):
            return obj[1:] if isinstance(obj, str) and obj.startswith("#") else None

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    root = io.BytesIO()
    Ids(root, 2).dump({"whole": "#20", "part": "#21"})
    members = {
        "sys_info": pickled({}),
        "pickle": root.getvalue(),
        "tensors": pickled(2, (20, 10, torch.FloatStorage))
        + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 0)
        + pickled((21, 11, torch.FloatStorage))
        + struct.pack("<i4x3q", 1, 2, 1, 1),
        "storages": pickled(1, (10, "cpu", torch.FloatStorage))
        + struct.pack("<q6f", 6, *range(6))
        + pickled([(11, 10, 2, 4)]),
    }
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


class CountingFile:
    """Has no readinto or descriptor, and gives at most `longest` bytes at a time."""

    def __init__(self, content, longest=1 << 40):
        self._stream = io.BytesIO(content)
        self._longest = longest
        self.seek, self.tell = self._stream.seek, self._stream.tell
        self.reads = []

    def read(self, size):
        content = self._stream.read(min(size, self._longest))
        self.reads.append(len(content))
        return content
