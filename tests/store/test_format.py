"""`version1/` must open in every release, so never write it again. The reader here follows docs/storage-format.md."""

import hashlib
import io
import json
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hotrow as hr
from tests.store.releases import FIXTURES, write_version2
from tests.store.support import bitwise_crc32c

FIXTURE = Path(__file__).with_name("version1")
SEED = 11
TABLES = (
    hr.Table("hashed", 2**48, 3, init_range=0.5),
    hr.Table("brain", 100, 3, "mean", {"left": "sum", "right": "mean"}, dtype="bfloat16"),
    hr.Table("half", 100, 1, None, dtype="float16", trainable=False),
    hr.Table("bytes", 100, 3, dtype="int8"),
    hr.Table("nibbles", 100, 3, dtype="int4"),
)
WRITTEN = {
    "hashed": (2**48 - 1, [1.5, -2, 3]),
    "brain": (7, [0.5, 4, -8]),
    "half": (99, [0.25]),
    "bytes": (0, [-1, 254, 16]),
    "nibbles": (1, [32, 2, 8]),
}


def write_like_the_fixture(path):
    with hr.Embeddings(TABLES, hr.Adam(0.5, betas=(0.5, 0.75), eps=0), path=path, cache_bytes=4096, seed=SEED) as emb:
        for name, (id, values) in WRITTEN.items():
            emb.write_rows(name, [id], [values])
        emb.checkpoint(b"before the step", keep=True)
        emb.update(hr.Batch.from_dict({"hashed": [2**48 - 1]}), {"hashed": np.float32([[2, -4, 8]])})
        emb.checkpoint()
        emb.write_rows("half", [99], [[-0.75]])


def varint(keys):
    value = shift = 0
    while (byte := keys.read(1)[0]) >= 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift


def read_keys(data, number, checksum, version1_sizes):
    """Yields each key's table, id, record and time. A deletion has no record."""
    magic, own_number, start, size, version, own_checksum = struct.unpack("<8sQIIII", data[-32:])
    assert (magic, own_number, len(data) % 4096) == (b"hotrowsg", number, 0)
    assert checksum == own_checksum == bitwise_crc32c(data[start:-4])
    sizes, blocks, offset = version1_sizes, [(start, size, None, None, None)], 0
    if version == 2:
        sizes = struct.unpack_from(f"<{struct.unpack_from('<I', data, start)[0]}I", data, start + 4)
        blocks = struct.iter_unpack("<IIIId", data[start + 4 + 4 * len(sizes) : start + size])
    for start, size, count, checksum, oldest in blocks:
        keys, time, times = io.BytesIO(data[start : start + size]), -np.inf, []
        while keys.tell() < size:
            if (code := varint(keys) if version == 2 else 1 + 2 * varint(keys)) == 0:
                (time,), code = struct.unpack("<d", keys.read(8)), varint(keys)
            table, id, record = (code - 1) // 2, varint(keys), None
            if code % 2:
                record, offset = data[offset : offset + sizes[table]], offset + sizes[table] + 4
                assert data[offset - 4 : offset] == struct.pack(
                    "<I", bitwise_crc32c(struct.pack("<qq", table, id) + record)
                )
            times.append(time if record else np.inf)
            yield table, id, record, time
        assert offset == start
        offset = start + size + -size % 4
        assert version == 1 or (count, checksum, oldest) == (len(times), bitwise_crc32c(data[start:offset]), min(times))


def read_directory(path):
    first_line, body = (path / "manifest").read_bytes().split(b"\n", 1)
    assert first_line in [b"hotrow-store %d %08x" % (version, bitwise_crc32c(body)) for version in (1, 2)]
    manifest, records = json.loads(body), {}
    manifest["times"] = {}
    for number, size, checksum in manifest["head"]["segments"]:
        data = (path / f"{number:08}.rows").read_bytes()
        assert len(data) == size
        version1_sizes = manifest.get("version1_record_bytes", manifest["record_bytes"])
        for table, id, record, time in read_keys(data, number, checksum, version1_sizes):
            records[table, id], manifest["times"][table, id] = record, time
    return manifest, {key: record for key, record in records.items() if record}


def scrambled(key, id):
    x = (key + id * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def initial_row(table, id):
    key = int.from_bytes(hashlib.sha256(f"{SEED}:{table.name}".encode()).digest()[:8], "little")
    high, low = divmod(scrambled(key, id), 2**32)
    y = np.arange(table.dim, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(low)
    y = (y ^ y >> 16) * np.uint32(0x85EBCA6B) + np.uint32(high)
    y = (y ^ y >> 13) * np.uint32(0xC2B2AE35)
    bits = (y ^ y >> 16) & np.uint32(0xFFFFFF00)
    row = bits.view(np.int32).astype(np.float32) * np.float32(2**-31) * np.float32(table.init_range)
    return row.astype(ml_dtypes.bfloat16 if table.dtype == "bfloat16" else table.dtype).astype(np.float32)


@pytest.fixture(params=["kept", "written now"])
def directory(request, tmp_path):
    if request.param == "kept":
        shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    else:
        write_like_the_fixture(tmp_path)
    return tmp_path


def test_the_bytes_are_as_documented(directory):
    manifest, records = read_directory(directory)
    assert records == {
        (0, 2**48 - 1): struct.pack("<9f", 1, -1.5, 2.5, 1, -2, 4, 1, 4, 16),
        (1, 7): np.array([0.5, 4, -8, 0], ml_dtypes.bfloat16).tobytes() + bytes(24),
        (2, 99): struct.pack("<e2x", -0.75),
        (3, 0): struct.pack("<3Bx2f", 0, 255, 17, 1, -1),
        (4, 1): struct.pack("<2B2x2f", 0x0F, 0x03, 2, 2),
    }
    earlier = read_directory(FIXTURE)[0]
    for table, then in zip(manifest["schema"]["tables"], earlier["schema"]["tables"], strict=True):
        assert table.items() >= then.items()
    assert manifest["head"]["state"]["steps"] == earlier["head"]["state"]["steps"]


@pytest.mark.parametrize("kept", [True, False])
def test_what_version2_added_is_as_documented(tmp_path, kept):
    shutil.copytree(FIXTURES / ("version2" if kept else "version1"), tmp_path, dirs_exist_ok=True)
    if not kept:
        write_version2(tmp_path)
    manifest, records = read_directory(tmp_path)
    assert (manifest["numbers"], manifest["schema"]) == (
        [5, 0, 1, 2, 3, 4],
        read_directory(FIXTURES / "version2")[0]["schema"],
    )
    assert (records.keys() & {(1, 7), (5, 1)}, records[2, 98]) == (set(), struct.pack("<e10x", 2))
    assert [(records[5, id], manifest["times"][5, id]) for id in (2, 3)] == [
        (struct.pack("<6f", 0.375, 0.375, -1.5, -1.5, 9, 9), time) for time in (4, 7)
    ]
    state, (size, digest) = manifest["head"]["state"], manifest["head"]["attachments"]["waiting"]
    assert (state["clock"], state["waiting"], size) == ([7, 0], [0, 0, 0, 0, 0, 1], 13)
    assert (data := (tmp_path / f"{digest}.data").read_bytes()) == struct.pack("<qIB", 4, 1, 0)
    assert hashlib.sha256(data).hexdigest()[:32] == digest


@pytest.mark.parametrize(
    ("optimizer", "record", "settings"),
    [
        (hr.SGD(0.5), [0, 3], {}),
        (hr.Adagrad(0.5, eps=0), [0.5, 1.5, 4, 16], {"eps": 0, "initial_accumulator_value": 0}),
        (hr.RowwiseAdagrad(10**0.5, eps=0), [-1, 5, 10], {"eps": 0, "initial_accumulator_value": 0}),
    ],
    ids=["SGD", "Adagrad", "RowwiseAdagrad"],
)
def test_the_other_optimizers_are_stored_as_documented(tmp_path, request, optimizer, record, settings):
    with hr.Embeddings([hr.Table("w", 9, 2)], optimizer, path=tmp_path, cache_bytes=4096) as emb:
        emb.write_rows("w", [3], [[1, 1]])
        emb.update(hr.Batch.from_dict({"w": [3]}), np.float32([[2, -4]]))
    manifest, records = read_directory(tmp_path)
    assert np.frombuffer(records[0, 3], "<f4") == pytest.approx(record)
    assert manifest["schema"]["optimizer"] == request.node.callspec.id
    assert manifest["schema"]["settings"] == {"lr": optimizer.lr, "weight_decay": 0} | settings


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "top"), [("int8", 255), ("int4", 15)])
def test_quantized_rows_never_written_are_as_documented(dtype, top):
    table = hr.Table("codes", 50, 38, dtype=dtype)
    records = hr.Embeddings([table], seed=SEED, cache_bytes=4096)._storage.reader()(0, np.arange(50))
    for id, record in enumerate(records):
        weights = initial_row(hr.Table("codes", 50, 38), id)
        bias, scale = weights.min(), np.float32((float(weights.max()) - float(weights.min())) / top)
        codes = np.rint(np.minimum((weights - bias) / scale, top)).astype(np.uint8)
        packed = codes if dtype == "int8" else codes[::2] | codes[1::2] << 4
        assert record.tobytes() == packed.tobytes() + bytes(-len(packed) % 4) + struct.pack("<2f", scale, bias)


def test_hashed_ids_are_as_documented():
    text = 0xCBF29CE484222325
    for byte in "größe".encode():
        text = (text ^ byte) * 0x100000001B3 % 2**64
    expected = [scrambled(0x9E3779B97F4A7C15, value) % 10**15 for value in (text, 7, -3)]
    assert hr.hash_ids(["größe", 7, -3], 10**15).tolist() == expected


def test_it_opens_and_goes_on(directory):
    with hr.Embeddings.open(directory, cache_bytes=4096) as emb:
        assert (emb.tables, emb.lr, emb.checkpoints()) == (TABLES, 0.5, [1, 2])
        assert emb.read_rows("half", [99]).tolist() == [[-0.75]]
        emb.update(hr.Batch.from_dict({"hashed": [2**48 - 1]}), {"hashed": np.float32([[2, -4, 8]])})
        np.testing.assert_allclose(emb.read_rows("hashed", [2**48 - 1]), [[0.5, -1, 2]], rtol=1e-6)
        assert emb.restore(1) == b"before the step"
        for name, (id, values) in WRITTEN.items():
            assert emb.read_rows(name, [id]).tolist() == [values]
        for table in TABLES[:3]:
            assert np.array_equal(emb.read_rows(table, [table.rows - 2])[0], initial_row(table, table.rows - 2))
        assert emb.checkpoint() == 3
