from tests.support import run_python


def test_torch_the_store_and_data_frames_load_only_when_they_are_used():
    code = """
    import sys, hotrow as hr
    loaded = lambda: [name for name in ("hotrow.store", "torch", "pandas", "polars", "pyarrow") if name in sys.modules]
    batch = hr.Batch.from_dict({"t": hr.hash_ids(["a"], 9)})
    print(loaded())
    print(hr.Embeddings([hr.Table("t", 9, 2)]).lookup(batch).shape, loaded())
    """
    assert run_python(code=code) == "[]\n(1, 2) ['hotrow.store']\n"
