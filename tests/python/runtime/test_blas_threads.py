import os

import pytest
from support import run_python

COUNT = """
import ctypes, scipy_openblas32, tensorsmith as ts
ts.ones(200, 200) @ ts.ones(200, 200)
library = ctypes.CDLL(scipy_openblas32.get_lib_dir() + "/libscipy_openblas.so")
print(library.scipy_openblas_get_num_threads())
"""


@pytest.mark.parametrize(("ours", "theirs", "wanted"), [(1, 2, 1), (2, 1, 1), (2, 2, 2)])
def test_openblas_keeps_to_the_lower_of_its_setting_and_ours(ours, theirs, wanted, monkeypatch):
    pytest.importorskip("scipy_openblas32")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setenv("TENSORSMITH_NUM_THREADS", str(ours))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", str(theirs))
    assert run_python(COUNT) == f"{wanted}\n"
