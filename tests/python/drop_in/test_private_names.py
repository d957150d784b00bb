"""PyTorch may rename or drop any private name, and the values must stay right."""

import ast
import fractions
import functools
import io
import operator
import types

import pytest
import tensorsmith as ts
import tensorsmith.torch as tt
import torch
import torch.distributed.checkpoint as dcp
import torch.utils._device  # PyTorch imports it only for a default device.
from distributed_samples import load_dcp, save_dcp
from drop_in_support import counting, described
from samples import special_tensors
from support import ROOT, records_of, saved_by_torch, saved_by_us
from tensorsmith import _pytorch_internals as internals
from tensorsmith.distributed import Writer
from tensorsmith.torch import _originals
from torch import serialization
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PACKAGE = ROOT / "python" / "tensorsmith"
NAMES = {it.path: it for it in vars(internals).values() if isinstance(it, internals._Name)}
# Python's, other libraries', a key in files, and the parameters that torch.save documents.
NOT_PYTORCHS = {"_TemporaryFileWrapper", "_asdict", "_exit", "_fields", "_getframe", "_replace"}
NOT_PYTORCHS |= {"_log_model", "_prepare_weights", "_ragged_idx"}
NOT_PYTORCHS |= {"_register_atexit", "_use_new_zipfile_serialization", "_disable_byteorder_record"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_private_names(tree, ours):
    """Those reached from an import of PyTorch's, and any that the package does not define."""
    roots, found = {"torch"}, set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    roots.add(alias.asname or alias.name)
                    found.update(parts)
    uses_pytorch = bool(found)  # Elsewhere, such text is a name that a file holds.
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                while isinstance(owner, ast.Attribute):
                    owner = owner.value
                if getattr(owner, "id", None) in roots or name not in ours:
                    found.add(name)
            case ast.keyword(str(name)) if uses_pytorch and name not in ours:
                found.add(name)
            case ast.Constant(str(name)) if (
                uses_pytorch and name.isidentifier() and name not in ours
            ):
                found.add(name)
    return set(filter(is_private, found))


def test_only_one_module_uses_private_names_of_pytorchs():
    paths = [it for it in PACKAGE.rglob("*.py*") if it.suffix in (".py", ".pyi")]
    trees = {it: ast.parse(it.read_text()) for it in paths if it.stem != "_pytorch_internals"}
    ours = NOT_PYTORCHS.union(*map(defined_in, trees.values()), (it.stem for it in paths))
    found = {path.name: foreign_private_names(tree, ours) for path, tree in trees.items()}
    assert {name: used for name, used in found.items() if used} == {}
    sample = """
from torch.utils._pytree import tree_map
from torch import serialization as s
s._load(x._cdata, getattr(x, "_spec"), _internal=True)
name = "_guards"
"""
    wanted = {"_pytree", "_load", "_cdata", "_spec", "_internal", "_guards"}
    assert foreign_private_names(ast.parse(sample), ours) == wanted


def test_this_pytorch_has_every_name():
    absent = {path for path, name in NAMES.items() if name.find() is None}
    if torch.__version__ < "2.8":  # These came after the oldest release that we support.
        absent -= {"mps._host_alias_storage", "_C._distributed_c10d._dump_fr_trace_json"}
    assert absent <= {"_C._cuda_getCurrentRawStream"}


def plain():
    base = torch.arange(1000.0)
    return {"w": base, "view": base[5:], "p": torch.nn.Parameter(torch.ones(3)), "step": 7}


def unusual():
    return plain() | {"rate": fractions.Fraction(1, 3)}


def assert_loads_are_right_and_verified(path):
    for state in (plain(), unusual()):
        for legacy in (True, False):
            path.write_bytes(saved_by_torch(state, legacy=legacy))
            got = tt.load(path, weights_only="rate" not in state)
            assert described(got) == described(torch.load(path, weights_only=False))
    assert tt.load(path, weights_only=False, mmap=True)["w"].equal(state["w"])
    assert tt.load(path, "meta", weights_only=False)["w"].is_meta
    with pytest.raises(Exception, match="Weights only load failed"):
        tt.load(path)
    path.write_bytes(path.read_bytes().replace(state["w"][9:12].numpy().tobytes(), bytes(12)))
    for f, mmap in ((path, False), (path, True), (io.BytesIO(path.read_bytes()), False)):
        with pytest.raises(ts.CheckpointError):
            tt.load(f, weights_only=False, mmap=mmap)


@pytest.fixture(params=NAMES)
def gone(request, monkeypatch):
    """PyTorch's own code still needs the name, so it is gone only for us."""
    monkeypatch.setattr(NAMES[request.param], "_get", operator.attrgetter(f"{request.param}_gone"))
    return request.param


def test_loads_without_each_name(gone, path):
    assert_loads_are_right_and_verified(path)


def test_tensors_for_pytorch_without_each_name(gone):
    for tensor, _ in special_tensors().values():
        try:
            got = ts.load(io.BytesIO(saved_by_torch(tensor)), framework="torch")
        except NotImplementedError as refusal:
            assert f"torch.{gone}" in str(refusal)
            assert tensor.is_quantized or tensor.is_nested
        else:
            assert described(got) == described(tensor)


def test_saves_without_each_name(gone, path):
    hooked = torch.ones(2, requires_grad=True)
    hooked.register_hook(print)
    state = plain() | {"hooked": hooked, "typed": torch.ones(2).storage()}
    tt.save(state, path)
    wanted = records_of(saved_by_torch(state))
    assert records_of(path.read_bytes())["data.pkl"] == wanted["data.pkl"]
    for f in (path, io.BytesIO(saved_by_us(state))):
        assert described(torch.load(f)) == described(torch.load(io.BytesIO(saved_by_torch(state))))
    with serialization.skip_data():
        tt.save(torch.ones(2), path)
    assert not torch.load(path).any()
    try:
        tt.save(torch._efficientzerotensor(3), path)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            saved_by_torch(torch._efficientzerotensor(3))
    else:
        assert not torch.load(path).any()


def test_a_module_whose_hooks_we_cannot_see_is_taken_to_have_some():
    module = torch.nn.Linear(1, 1)
    assert not (internals.may_edit_state(module) or internals.has_load_hooks(module, "post"))
    del module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    assert internals.may_edit_state(module) and internals.has_load_hooks(module, "post")


def test_a_typed_storage_that_keeps_its_bytes_under_another_name():
    bytes_ = torch.UntypedStorage(2)
    assert internals.untyped(types.SimpleNamespace(untyped=lambda: bytes_)) is bytes_


@pytest.mark.parametrize(
    "gone", [it for it in NAMES if it.startswith(("distributed.", "utils."))], indirect=True
)
def test_the_distributed_writer_without_each_name(gone, tmp_path):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        part = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (1,)), [Shard(0)])
        state = {"part": part, "inner": {"whole": torch.ones(2)}}
        staged = Writer(tmp_path).stage(state)
    finally:
        torch.distributed.destroy_process_group()
    part.to_local().zero_(), state["inner"]["whole"].zero_()
    assert staged["part"].placements == part.placements
    assert staged["part"].to_local().sum() + staged["inner"]["whole"].sum() == 5
    save_dcp({"w": torch.zeros(2)}, tmp_path)
    if is_refused := gone.endswith("_StorageInfo"):
        with pytest.raises(dcp.CheckpointException, match="save with dcp.FileSystemWriter"):
            save_dcp({"w": torch.ones(2)}, tmp_path, Writer)
    else:
        save_dcp({"w": torch.ones(2)}, tmp_path, Writer)
    load_dcp(loaded := {"w": torch.empty(2)}, dcp.FileSystemReader(tmp_path))
    assert loaded["w"].tolist() == [not is_refused] * 2


def renamed(code, old, new):
    return code.replace(
        co_names=tuple(new if name == old else name for name in code.co_names),
        co_consts=tuple(
            renamed(it, old, new) if isinstance(it, types.CodeType) else it for it in code.co_consts
        ),
    )


@pytest.mark.parametrize("is_kept", [False, True], ids=["removed", "no longer called"])
@pytest.mark.parametrize(
    "name", sorted({it.split(".")[1] for it in NAMES if "serialization." in it})
)
def test_loads_after_pytorch_renames_each_name(name, is_kept, path, monkeypatch):
    monkeypatch.setattr(serialization, "_new", getattr(serialization, name), raising=False)
    for it in list(vars(serialization).values()):
        if isinstance(it, types.FunctionType) and it.__globals__ is vars(serialization):
            monkeypatch.setattr(it, "__code__", renamed(it.__code__, name, "_new"))
    if not is_kept:
        monkeypatch.delattr(serialization, name)
        # Tensor.__reduce_ex__ looks there too.
        for it in (torch.Tensor.__reduce_ex__, torch.Tensor._reduce_ex_internal):
            monkeypatch.setattr(it, "__code__", renamed(it.__code__, name, "_new"))
    assert_loads_are_right_and_verified(path)


def test_a_load_that_another_library_has_wrapped_is_called_whole(path, monkeypatch):
    original = _originals.torch_load

    @functools.wraps(original)
    def wrapper(*args, **options):
        return original(*args, **options)

    monkeypatch.setattr(_originals, "torch_load", wrapper)
    with counting() as risen:
        assert_loads_are_right_and_verified(path)
    assert risen.keys() == {"handed_over"}


def test_a_legacy_loader_that_does_not_take_our_storages_reads_the_file_itself(path, monkeypatch):
    loader = serialization._legacy_load
    code = renamed(loader.__code__, "_get_restore_location", "_new")
    mentioning = code.replace(co_names=(*code.co_names, "_get_restore_location"))
    monkeypatch.setattr(loader, "__code__", mentioning)
    monkeypatch.setattr(serialization, "_new", serialization._get_restore_location, raising=False)
    path.write_bytes(saved_by_torch(unusual(), legacy=True))
    with counting() as risen:
        assert tt.load(path, weights_only=False)["w"].equal(torch.arange(1000.0))
    assert risen == {"handed_over": 1}
