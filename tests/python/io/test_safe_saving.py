"""A save leaves the old checkpoint or the new one, and nothing else."""

import gc
import io
import os
import stat
import threading

import pytest
import tensorsmith as ts
from support import load_bytes, run_python

NAMES = ["model.pt", "model.safetensors"]

KILL_SAVES = """
import os, random, signal, sys, time
import tensorsmith as ts

path, shard_size, kills = sys.argv[1], int(sys.argv[2]) or None, int(sys.argv[3])
random.seed(0)
def save(value):
    state = {str(i): ts.full((300_000,), value) for i in range(4)}
    ts.save(state, path, max_shard_size=shard_size, durable=False)

started = time.perf_counter()
save(0)
duration = time.perf_counter() - started
seen = set()
for attempt in range(1, kills + 1):
    child = os.fork()
    while child == 0:
        save(attempt)
    time.sleep(random.uniform(0, 1.5 * duration))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    state = ts.load(os.path.dirname(path) if shard_size else path)
    (value,) = {int(end) for tensor in state.values() for end in (tensor.min(), tensor.max())}
    assert len(state) == 4
    seen.add(value == attempt)
    duration *= 0.8 if value == attempt else 1.25
print(len(seen))
"""


@pytest.mark.parametrize(
    ("name", "shard_size"), [("model.pt", 0), ("model.safetensors", 0), ("model.safetensors", 1)]
)
def test_a_kill_at_100_random_moments_leaves_the_old_or_the_new(name, shard_size, tmp_path):
    assert run_python(KILL_SAVES, tmp_path / name, shard_size, 100) == "2\n"


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_the_old_file(name, tmp_path):
    path = tmp_path / name
    ts.save({"w": ts.ones(2)}, path)
    output = run_python(
        """
        import resource, sys, tensorsmith as ts
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        try:
            ts.save({"w": ts.zeros(5_000_000)}, sys.argv[1])
        except OSError as error:
            print(error.filename)
        """,
        path,
    )
    assert output == f"{path}\n"
    assert list(tmp_path.iterdir()) == [path]
    assert ts.load(path)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("unsavable", [lambda: 1, threading.Lock(), (n for n in ())])
def test_an_object_that_cannot_be_saved_leaves_the_old_file(unsavable, path):
    ts.save("old", path)
    with pytest.raises(TypeError):
        ts.save({"w": ts.ones(2), "bad": unsavable}, path)
    assert list(path.parent.iterdir()) == [path]
    assert ts.load(path) == "old"


def test_an_interrupted_sharded_save_leaves_the_old_set(tmp_path):
    path = tmp_path / "model.safetensors"
    ts.save({"a": ts.ones(9), "b": ts.ones(9)}, path, max_shard_size=1)
    before = sorted(tmp_path.iterdir())

    def interrupt(done, total):
        if done >= total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.save(
            {"a": ts.zeros(999), "b": ts.zeros(999)}, path, max_shard_size=1, progress=interrupt
        )
    assert sorted(tmp_path.iterdir()) == before
    assert ts.load(tmp_path)["a"].tolist() == [1] * 9


@pytest.mark.parametrize("name", NAMES)
def test_permissions_and_symlinks_are_respected(name, tmp_path):
    link, target = tmp_path / name, tmp_path / "target"
    link.symlink_to("target")
    mask = os.umask(0o027)
    try:
        ts.save({"w": ts.ones(1)}, link)
    finally:
        os.umask(mask)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.chmod(0o600)
    ts.save({"w": ts.zeros(1)}, link)
    assert (
        link.is_symlink(),
        stat.S_IMODE(target.stat().st_mode),
        ts.load(target)["w"].item(),
    ) == (True, 0o600, 0)


def test_bad_destinations_raise_the_systems_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        ts.save(1, tmp_path / "absent" / "model.pt")
    with pytest.raises(IsADirectoryError):
        ts.save(1, tmp_path)
    with (tmp_path / "text").open("w") as file, pytest.raises(TypeError, match="'wb'"):
        ts.save(1, file)
    with pytest.raises(FileNotFoundError):
        ts.load(tmp_path / "absent.pt")


def test_a_file_object_that_takes_little_at_a_time():
    class Slow:
        taken = b""

        def write(self, content):
            self.taken += content[:100]
            return min(len(content), 100)

    file = Slow()
    ts.save(ts.arange(500), file)
    assert load_bytes(file.taken).tolist() == list(range(500))


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled, path):
    (gc.enable if enabled else gc.disable)()
    try:
        ts.save([ts.ones(2)], path)
        ts.load(path)
        with pytest.raises(TypeError):
            ts.save(lambda: None, path)
        with pytest.raises(ts.CheckpointError):
            ts.load(io.BytesIO())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
