"""A save does what it was asked, or says why not."""

import io

import pytest
import tensorsmith as ts
import torch
from support import saved_by_us


@pytest.mark.parametrize(
    ("location", "tag"), [("cuda:3", "cuda:3"), (1, "cuda:1"), ("cpu:0", "cpu"), ("mps:0", "mps")]
)
def test_location_tags_every_storage(location, tag, device):
    content = saved_by_us([ts.ones(2, device=device), torch.zeros(3)], location=location)
    tags = []
    loaded = torch.load(io.BytesIO(content), lambda storage, tag: tags.append(tag) or storage)
    assert (tags, [tensor.tolist() for tensor in loaded]) == ([tag, tag], [[1, 1], [0, 0, 0]])


def test_a_location_that_cannot_be_recorded_is_refused():
    with pytest.raises(ValueError, match="holds data"):
        saved_by_us(ts.ones(1), location="meta")
    with pytest.raises(ValueError, match="records no device"):
        saved_by_us({"w": ts.ones(1)}, format="safetensors", location="cpu")
