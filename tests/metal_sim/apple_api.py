"""Fetches PyObjC's published description of Apple's GPU frameworks."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "12.2.2"
MEMBER = "metadata/raw/arm64-26.5.fwinfo"
# In dependency order, with the SHA-256 of each source distribution.
FRAMEWORKS = {
    "Metal": "0e7289281cb44ac9f4379ad9c6a6602a7a15fd491acc35949cdc05c5b9790b94",
    "MetalPerformanceShaders": "0113925764bc02071389e20066fb687b13edabc9fba2a55235542554251fe5e4",
    "MetalPerformanceShadersGraph": (
        "77d9afbed19220a3207393d72c44c4e891d005543816d87dcf49d0c5f1d1bc6d"
    ),
}


def package_index():
    """The index that pip is set to use."""
    import pypi_simple

    # -I, because pip's isolated builds hide pip itself through PYTHONPATH.
    asked = [sys.executable, "-I", "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.strip()
    return pypi_simple.PyPISimple(
        os.environ.get("PIP_INDEX_URL") or configured or pypi_simple.PYPI_SIMPLE_ENDPOINT
    )


def download(framework):
    # pip cannot download these off macOS, because it runs their setup.py.
    with package_index() as index, tempfile.TemporaryDirectory() as folder:
        packages = index.get_project_page(f"pyobjc-framework-{framework}").packages
        sdist = next(p for p in packages if p.version == VERSION and p.package_type == "sdist")
        archive = Path(folder, "sdist.tar.gz")
        index.download_package(sdist, archive, verify=False)
        if hashlib.sha256(archive.read_bytes()).hexdigest() != FRAMEWORKS[framework]:
            sys.exit(f"{sdist.filename} does not have the expected SHA-256")
        with tarfile.open(archive) as members:
            return members.extractfile(f"{sdist.filename.removesuffix('.tar.gz')}/{MEMBER}").read()


def definitions(framework, cache):
    saved = Path(cache, f"{framework}-{VERSION}.json")
    if not saved.exists():
        saved.parent.mkdir(parents=True, exist_ok=True)
        partial = saved.with_suffix(f".{os.getpid()}")
        partial.write_bytes(re.sub(rb"(?m)^//.*$", b"", download(framework)))
        partial.replace(saved)
    return json.loads(saved.read_bytes())["definitions"]
