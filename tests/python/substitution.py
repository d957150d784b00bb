"""Puts a costly value in place of each value of sound pickles, which random changes rarely do.

Whatever prints, hashes, compares or converts such a value unchecked never returns, or crashes.
"""

import collections
import contextlib
import faulthandler
import io
import itertools
import pickle
import pickletools
import warnings

import numpy as np
import tensorsmith as ts
import torch
from samples import STANDARD_VALUES, Remote, special_tensors, zoo
from support import load_bytes, records_of, saved_by_torch, zipped

warnings.simplefilter("ignore")
SPARE_MEMO = (2**24).to_bytes(4, "little")
COSTLY = {
    "a tuple that doubles": b"K\1" + b"2\x86" * 60,
    "a list that doubles": b"K\1" + (b"r" + SPARE_MEMO + b"0(j" + SPARE_MEMO + b"2l") * 28,
    "a deep tuple": b")" + b"\x85" * 1100,
    "a large count": b"J\xff\xff\xff\x7f",
    "a huge number": b"\x8b\0\x40\0\0" + b"\x7f" * 0x4000,
}
TENSORS = [
    torch.nn.Parameter(torch.ones(2, dtype=torch.cfloat).conj()),
    torch.ones(2, dtype=torch.uint16),
    torch.ones(2, device="meta"),
    Remote(torch._utils._rebuild_device_tensor_from_numpy, np.arange(3, dtype="f4")),
    *(tensor for tensor, _ in special_tensors().values()),
]
OTHERS = [*STANDARD_VALUES, np.zeros(1, [("a", "i4", (2,))]), torch.Size([1]), torch.device("cpu")]


def substituted(pickled, costly):
    """The pickle, with each value in turn popped and replaced."""
    opcodes = list(pickletools.genops(pickled))
    for (opcode, _, _), (_, _, end) in itertools.pairwise(opcodes):
        if opcode.stack_after and opcode.name != "MARK":
            yield pickled[:end] + b"0" + costly + pickled[end:]


def files(costly):
    for value in [*TENSORS, *OTHERS, *zoo()]:
        records = records_of(saved_by_torch(value))
        kept = {name: records[name] for name in records if name.startswith("data/")}
        for pickled in substituted(records["data.pkl"], costly):
            yield zipped(kept | {"data.pkl": pickled})
    # Only protocol 5 gives arrays as buffers.
    for pickled in substituted(pickle.dumps(np.ones((2, 3, 4)).transpose(1, 0, 2), 5), costly):
        yield zipped({"data.pkl": pickled})


def try_everywhere():
    outcomes = collections.Counter()
    for content in itertools.chain.from_iterable(map(files, COSTLY.values())):
        faulthandler.dump_traceback_later(20, exit=True)
        with contextlib.suppress(ts.CheckpointError):
            ts.open(io.BytesIO(content)).plain_values()
        try:
            load_bytes(content, "cpu", framework="torch")
            outcomes["loaded"] += 1
        except ts.CheckpointError:
            outcomes["refused"] += 1
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))
