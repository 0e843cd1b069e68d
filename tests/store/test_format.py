"""`version1/` must open in every release, so never write it again. The reader here follows docs/storage-format.md."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hotrow as hr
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


def varints(data):
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0


def read_directory(path):
    first_line, body = (path / "manifest").read_bytes().split(b"\n", 1)
    assert first_line == b"hotrow-store 1 %08x" % bitwise_crc32c(body)
    manifest, records = json.loads(body), {}
    for number, size, checksum in manifest["head"]["segments"]:
        data = (path / f"{number:08}.rows").read_bytes()
        magic, own_number, records_end, keys_size, version, own_checksum = struct.unpack("<8sQIIII", data[-32:])
        assert (magic, own_number, version, len(data), size % 4096) == (b"hotrowsg", number, 1, size, 0)
        assert checksum == own_checksum == bitwise_crc32c(data[records_end:-4])
        numbers, offset = varints(data[records_end : records_end + keys_size]), 0
        for table, id in zip(numbers, numbers, strict=True):
            end = offset + manifest["record_bytes"][table]
            records[table, id] = record = data[offset:end]
            assert data[end : end + 4] == struct.pack("<I", bitwise_crc32c(struct.pack("<qq", table, id) + record))
            offset = end + 4
        assert offset == records_end
    return manifest, records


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
    assert manifest["schema"] == read_directory(FIXTURE)[0]["schema"]
    assert manifest["head"]["state"] == read_directory(FIXTURE)[0]["head"]["state"]


@pytest.mark.parametrize(
    ("optimizer", "record", "settings"),
    [
        (hr.SGD(0.5), [0, 3], {}),
        (hr.Adagrad(0.5, eps=0), [0.5, 1.5, 4, 16], {"eps": 0}),
        (hr.RowwiseAdagrad(10**0.5, eps=0), [-1, 5, 10], {"eps": 0}),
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
    assert manifest["head"]["state"]["settings"] == {"lr": optimizer.lr, "weight_decay": 0} | settings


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
