"""Lost power: a disk keeps only what was synced, and any part of what has happened to the directory since."""

import os
import shutil
import stat

import numpy as np

from hotrow.store import Store
from tests.store.support import assert_holds, churn, small_store


class Disk:
    """Stands in for `os.fsync`, and knows what it has made durable."""

    def __init__(self, directory, on_sync):
        self.directory, self.on_sync = directory, on_sync
        self.names, self.contents, self.open_files = {}, {}, {}

    def current_names(self):
        names = {file.name: file.stat().st_ino for file in self.directory.iterdir()}
        for name, inode in names.items():
            if inode not in self.open_files:  # so that its number is not given to another file
                self.open_files[inode] = os.open(self.directory / name, os.O_RDONLY)
        return names

    def fsync(self, fd):
        self.on_sync()
        status, names = os.fstat(fd), self.current_names()
        if stat.S_ISDIR(status.st_mode):
            self.names = names
        else:
            self.contents[status.st_ino] = os.pread(self.open_files[status.st_ino], status.st_size, 0)

    def after_power_loss(self, image, rng):
        shutil.rmtree(image, ignore_errors=True)
        image.mkdir()
        current, chance = self.current_names(), rng.choice([0, 0.5, 0.5, 1])
        for name in sorted(current | self.names):
            inode = (current if rng.random() < chance else self.names).get(name)
            if inode is not None:
                (image / name).write_bytes(self.contents.get(inode, rng.bytes(int(rng.integers(5000)))))


def test_power_lost_at_every_step_of_checkpointing(tmp_path, monkeypatch):
    rng, path, image = np.random.default_rng(0), tmp_path / "tables", tmp_path / "image"
    path.mkdir()
    models, allowed, seen = {0: {}}, {0}, set()

    def lose_power():
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda fd: None)
            for _ in range(3):
                disk.after_power_loss(image, rng)
                with small_store(image, direct=False) as store:
                    opened = store.state.get("version", 0)
                    assert opened in allowed
                    seen.add(opened == max(allowed) and len(allowed) == 2)
                    assert_holds(store, models[opened])
                    for id in store.checkpoints():
                        version = int(store.restore(id))
                        assert_holds(store, models[version])

    disk = Disk(path, lose_power)
    monkeypatch.setattr(os, "fsync", disk.fsync)
    store, model = small_store(path), {}
    for version in range(1, 7):
        churn(store, model, rng, rounds=4)
        lose_power()
        models[version] = dict(model)
        allowed.add(version)
        store.checkpoint({"version": version}, b"%d" % version, keep=version == 1)
        allowed.remove(version - 1)
        lose_power()
        if version == 3:
            store.release(1)
        if version == 4:
            store.close()
            store = Store.open(path)
    assert seen == {False, True}
    for fd in disk.open_files.values():
        os.close(fd)
