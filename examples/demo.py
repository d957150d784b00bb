"""Loads a checkpoint onto the best device present and shows its tensors.

Usage: python demo.py [CHECKPOINT]
"""

import sys
from pathlib import Path

import tensorsmith as ts

SHOWN_IN_FULL = 3

path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("tagged_cuda.pt")
try:
    with ts.open(path, map_location="auto", progress=True) as checkpoint:
        tags = sorted({checkpoint.get_slice(name).location for name in checkpoint})
        tensors = checkpoint.load()
except (ts.Error, OSError) as failure:
    sys.exit(str(failure))

print(f"Loaded {len(tensors)} tensors, saved on {tags}, onto {ts.device('auto')}")
for number, (name, tensor) in enumerate(tensors.items()):
    print(f"{name!r}: {tensor.dtype} {list(tensor.shape)} on {tensor.device}")
    if number < SHOWN_IN_FULL:
        print(tensor)
