"""Runs tests/cpp/consumer's program, in which there is no Python."""

import hashlib
import io
import subprocess


def dumped(program, file, device):
    """Each tensor by name, as the folders of published checkpoints describe them."""
    output, found = io.BytesIO(subprocess.check_output([program, file, device])), {}
    while name := output.readline():
        dtype, size, *shape = output.readline().decode().split()
        digest = hashlib.sha256(output.read(int(size))).hexdigest()[:16]
        found[name[:-1].decode()] = f"{dtype} {list(map(int, shape))} {digest}"
    return found
