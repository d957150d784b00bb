"""Feeds the parsers damaged files. Each must load or raise CheckpointError, in bounded memory.

CI calls `mutate`. `make fuzz` runs this file, for the coverage-guided search.
"""

import collections
import contextlib
import io
import itertools
import pickle
import random
import resource
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path

import tensorsmith as ts
import torch
from distributed_seeds import distributed_seeds
from format_samples import format_seeds
from gguf_samples import quantized_seeds
from samples import STANDARD_VALUES, special_tensors, tar_checkpoint, zoo
from support import records_of, saved_by_torch, saved_by_us, zipped

warnings.simplefilter("ignore")
BASE = torch.arange(12.0)
STATE = {
    "a": BASE.view(3, 4).t(),
    "b": torch.nn.Parameter(BASE[2:]),
    "c": torch.ones(2, dtype=torch.cfloat).conj(),
}
RICH = [
    STATE,
    torch.nn.Linear(2, 2).state_dict(),
    [tensor for tensor, _ in special_tensors().values()],
    zoo(),
    torch.device("cpu"),
]
RECORDS = records_of(saved_by_torch(RICH))
FOLDER = tempfile.TemporaryDirectory()
ts.save({"a": ts.ones(2), "b": ts.ones(2)}, Path(FOLDER.name, "m.safetensors"), max_shard_size=1)
INDEX = Path(FOLDER.name, "m.safetensors.index.json")

# The first byte of an input says what the rest is. Pickles get a sound zip around them.
WHOLE_FILE, PICKLE, SHARD_INDEX = b"\0", b"\1", b"\2"
SEEDS = [
    WHOLE_FILE + saved_by_torch(STATE),
    WHOLE_FILE + zipped(records_of(saved_by_torch(STATE)), compression=zipfile.ZIP_DEFLATED),
    WHOLE_FILE + saved_by_torch(STATE, legacy=True),
    WHOLE_FILE + tar_checkpoint(),
    WHOLE_FILE + saved_by_us(STATE, format="safetensors"),
    WHOLE_FILE + pickle.dumps(BASE),
    PICKLE + RECORDS["data.pkl"],
    *(PICKLE + pickle.dumps(STANDARD_VALUES, protocol) for protocol in (0, 2, 5)),
    SHARD_INDEX + INDEX.read_bytes(),
    # Small files, in which most changes reach the part that they are there for.
    *(WHOLE_FILE + saved_by_torch(part, legacy=True) for part in RICH[2][:6] + RICH[3]),
    *(WHOLE_FILE + saved_by_torch(part) for part in RICH[2][6:]),
    WHOLE_FILE + saved_by_torch(torch.nn.Sequential(torch.nn.Linear(1, 1)), legacy=True),
    *(WHOLE_FILE + pickle.dumps(value, 4) for value in STANDARD_VALUES),
]
SEEDS += [
    WHOLE_FILE + content for content in format_seeds() + distributed_seeds() + quantized_seeds()
]


def attempt(data):
    kind, content = bytes([data[0] % 3]) if data else WHOLE_FILE, data[1:]
    if kind == SHARD_INDEX:
        INDEX.write_bytes(content)
    elif kind == PICKLE:
        content = zipped(RECORDS | {"data.pkl": content})
    # Checksums would stop most changes to an archive before they reached a parser.
    verify = zlib.crc32(data) % 4 == 0
    with (
        contextlib.suppress(ts.CheckpointError),
        ts.open(INDEX if kind == SHARD_INDEX else io.BytesIO(content), verify=verify) as lazy,
    ):
        lazy.load()
        lazy.plain_values()
    with (
        contextlib.suppress(ts.CheckpointError, ts.LossyCastError),
        ts.open(
            INDEX if kind == SHARD_INDEX else io.BytesIO(content),
            "cpu",
            verify=verify,
            dequantize=True,
        ) as lazy,
    ):
        for name in itertools.islice(lazy, 8):
            weight = lazy.get_slice(name)
            if weight.scheme:
                weight[tuple(slice(size // 2, None, 2) for size in weight.shape)]
    try:
        ts.load(
            INDEX if kind == SHARD_INDEX else io.BytesIO(content),
            "cpu",
            dtype=ts.float16 if len(data) % 2 else None,
            verify=verify,
        )
    except (ts.CheckpointError, ts.LossyCastError):
        return "refused"
    return "loaded"


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )


def mutate(rounds):
    generator = random.Random(0)
    assert {attempt(seed) for seed in SEEDS} == {"loaded"}
    before = peak_mebibytes()
    outcomes = collections.Counter()
    for _ in range(rounds):
        data = bytearray(generator.choice(SEEDS))
        used = [at for at in range(1, len(data)) if any(data[max(1, at - 4) : at + 1])]
        for _ in range(generator.choice([1, 1, 2, 5])):
            at, other = generator.choice(used), generator.choice(used)
            replacement = generator.choice(
                [generator.randbytes(1), b"\xff" * 4, b"\0", b"", data[other : other + 8]]
            )
            data[at : at + generator.choice([1, len(replacement)])] = replacement
        outcomes[attempt(bytes(data))] += 1
    assert peak_mebibytes() - before < 500
    print(dict(outcomes))


if __name__ == "__main__":
    import atheris
    from tensorsmith._io.read import decompressors

    decompressors._LZMA_MEMORY = 400 << 20  # A dictionary is only reserved, which ASan counts.
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(SEEDS):
        (corpus / f"seed{number}").write_bytes(seed)
        attempt(seed)
    for name, module in list(sys.modules.items()):
        if name.startswith(("tensorsmith._io.", "tensorsmith._opaque")):
            for owner in (
                module,
                *(value for value in vars(module).values() if isinstance(value, type)),
            ):
                for function in list(vars(owner).values()):
                    if getattr(function, "__module__", None) == name and hasattr(
                        function, "__code__"
                    ):
                        atheris.instrument_func(function)
    atheris.Setup([*sys.argv, "-timeout=2", f"-rss_limit_mb={peak_mebibytes() + 500}"], attempt)
    atheris.Fuzz()
