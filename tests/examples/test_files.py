import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hotrow as hr
from hotrow.examples import click_log, histories
from hotrow.examples.files import BadInput, Format
from hotrow.examples.streaming import Order

CLEAN = "label,price,item,basket\n1,2.5,007,a|b\n0,,Café,\n0,-3,7,b\n"

SAVED_AS = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "quoted.csv": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "blank lines.csv": CLEAN.replace("\n", "\n\n") + ",,,\n  \n",
    "blank first line.csv": "\n" + CLEAN,
    "blank first lines.csv": "\ufeff" + ("\n \n" + CLEAN).replace("\n", "\r\n"),
    "blank first line.csv.gz": "\n" + CLEAN,
    "capitals.csv": CLEAN.replace("label,price,item", "LABEL, Price ,Item"),
    "spaces.csv": CLEAN.replace(",", ", ").replace("|", " | "),
    "trailing separator.csv": CLEAN.replace("\n", ",\n"),
    "decomposed.csv": CLEAN.replace("é", "e\u0301"),
    "no-break spaces.csv": CLEAN.replace("|", "\u00a0|\u00a0").replace("Café", "Café\u00a0"),
    "typeset numbers.csv": CLEAN.replace("-3", "\u22123").replace("2.5", "\uff12\uff0e\uff15").replace("7", "\uff17"),
    "whole numbers with a point.csv": CLEAN.replace(",7,", ",7.0,").replace("\n1,", "\n1.0,"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "no last newline.csv": CLEAN.rstrip(),
    "booleans.csv": CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,"),
    "it's [a] *; DROP.csv": CLEAN,
    "packed.csv.gz": CLEAN,
    "packed.csv.zst": "\n" + CLEAN,
    "decimal commas.csv": CLEAN.replace(",", ";").replace("2.5", "2,5"),
    "quoted decimal commas.csv": CLEAN.replace("2.5", '"2,5"').replace("\n1,", '\n"1,0",'),
    "signed labels.csv": CLEAN.replace("\n0,", "\n-1,").replace("\n1,", "\n+1,"),
    "title.csv": "Clicks in May, by label\n" + CLEAN + " \n",
    "title in a cell.csv": "Clicks in May,,,\n,,,\n" + CLEAN,
    "excel.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "index.csv": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "index read back.csv": "".join(f"{n or 'Unnamed: 0'},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


def read(path, numeric=("price",), label="label", **format):
    log = click_log.StoredLog(path, label, numeric, format=Format(**format))
    (samples,) = Order(len(log), len(log), None).buffers(log, 0, len(log))
    return samples


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as file:  # it compresses as the name says
        file.write(text.encode(errors="surrogateescape"))
    return path


def assert_is_the_clean_log(log):
    assert log.labels.tolist() == [1, 0, 0]
    np.testing.assert_allclose(log.dense, [[np.log(3.5)], [0], [-np.log(4)]], rtol=1e-6)
    expected = {"item": (["007", "Café", "7"], [0, 1, 2, 3]), "basket": (["a", "b", "b"], [0, 2, 2, 3])}
    assert {name: (ids.tolist(), offsets.tolist()) for name, (ids, offsets) in log.bags.items()} == {
        name: (hr.hash_ids(values, 2**48).tolist(), offsets) for name, (values, offsets) in expected.items()
    }


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    write(tmp_path / "day=1" / "it's a neighbour; DROP.csv", CLEAN)
    assert_is_the_clean_log(read(write(tmp_path / "day=1" / name, SAVED_AS[name])))


@pytest.mark.parametrize("name", ["log.parquet", "log.pq", "000000_0"])
def test_parquet_with_typed_and_list_columns(tmp_path, name):
    rows = "(true, 2.5, '007', ['a', 'b'], 4), (false, NULL, 'Café', NULL, 6), (false, -3, '7', ['b'], 9)"
    duckdb.sql(f"FROM (VALUES {rows}) log(label, price, item, basket, __index_level_0__)").write_parquet(
        str(tmp_path / name)
    )
    assert_is_the_clean_log(read(tmp_path / name))


def test_a_columns_type_does_not_change_its_values(tmp_path):
    columns = {
        "label": (pa.array([1, -1, None, -1], "int8"), ["1", "-1", "", "-1"]),
        "single": (pa.array([2.55, None, None, np.nan], "float32"), ["2.55", "", "", ""]),
        "double": (pa.array([np.nan, -1e300, None, None]), ["", "-1e300", "", ""]),
        "id": (pa.array([2**64 - 1, None, None, 0], "uint64"), [str(2**64 - 1), "", "", "0"]),
        "gaps": (pa.array([7.0, None, None, 1.5]), ["7", "", "", "1.5"]),
        "ids": (pa.array([[-7, None, 8], [], [None], None]), ["-7|8", "", "", ""]),
        "words": (pa.array([[" a", "b|c"], [None], [], ["7.0"]]), ["a|b|c", "", "", "7"]),
        "nans": (pa.array([7.0, np.nan, np.nan, 8.0], "float32"), ["7", "", "", "8"]),
        "bytes": (pa.array(["Café".encode(), b"", None, b"\xff"]), ["Café", "", "", "\\xFF"]),
        "category": (pa.array(["a", None, None, "b"]).dictionary_encode(), ["a", "", "", "b"]),
    }
    for name, values in zip(["typed", "text"], zip(*columns.values(), strict=True), strict=True):
        pq.write_table(pa.table(list(values), list(columns)), tmp_path / name)
    typed, text = (read(tmp_path / name, ["single", "double"]) for name in ("typed", "text"))
    assert typed.labels.tolist() == [1, 0, 0] and len(typed.bags) == 7
    np.testing.assert_equal(vars(typed), vars(text))


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    folder = tmp_path / "above=1" / "[log]"
    write(folder / "item=007" / "part-0.csv", "label,price,basket\n1,2.5,a|b\n")
    write(folder / "part-9.csv.gz", "Price;Basket;Item;Label\n;;Café;0\n;;;\n")
    write(folder / "part-10.csv", "label,price,item,basket\n")
    pq.write_table(pa.table({"label": [0], "price": [-3], "item": [7], "basket": [["b"]]}), folder / "part-11")
    notes = {"_SUCCESS": "", ".part-11.crc": "x", "part-11.crc": "x", "_temporary/part-1.csv": CLEAN}
    for name, text in (notes | {"part-5": "", "part-6.csv.gz": "", "part-7.csv": "\n"}).items():
        write(folder / name, text)
    found = read(folder)
    assert_is_the_clean_log(found)

    write(folder / "part-12.csv", "label,price,item\n1,2,3\n")
    with pytest.raises(BadInput, match=r"part-12\.csv has no column 'basket'"):
        read(folder)
    write(folder / "_delta_log" / "0.json", "{}")
    with pytest.raises(BadInput, match="may hold rows that were deleted"):
        read(folder)


def test_a_path_never_stands_for_another_file(tmp_path):
    write(tmp_path / "a" / "b*.csv", CLEAN)
    with pytest.raises(BadInput, match="both a backslash"):
        read(write(tmp_path / "a\\b*.csv", CLEAN))


def test_a_file_in_another_encoding_is_another_log(tmp_path):
    path = write(tmp_path / "log.csv", CLEAN)
    logs = [click_log.StoredLog(path, "label", [], format=Format(encoding=each)) for each in ("utf-8", "latin-1")]
    assert logs[0].checksum() != logs[1].checksum()


def prices(path, separator, cells, **format):
    text = "".join(f"{separator.join(row)}\n" for row in [("label", "price"), *(("1", f'"{each}"') for each in cells)])
    scaled = read(write(path / "log.csv", text), **format).dense[:, 0].astype(float)
    return pytest.approx(np.sign(scaled) * np.expm1(abs(scaled)), rel=1e-5)


@pytest.mark.parametrize(
    ("separator", "cells", "decimal", "expected"),
    [
        (",", ["1.250", "12.000"], None, [1.25, 12]),
        (",", ["1,250", "2.5", "-1,234,567.5"], None, [1250, 2.5, -1234567.5]),
        (",", ["1,250"], ",", [1.25]),
        (";", ["1.250", "0.125"], None, [1.25, 0.125]),
        (";", ["1.250", "2,5", "1.234,5", "1\u202f000,5", "1,5E+03"], None, [1250, 2.5, 1234.5, 1000.5, 1500]),
        (";", ["1.250", "1.000.000", "1'000"], None, [1250, 1e6, 1000]),
        (";", ["1.250", "12.000"], ",", [1250, 12000]),
        (";", ["1.250", "12.000"], ".", [1.25, 12]),
        ("\t", ["NULL", "\\N", " NA", "n/a", "#N/A", "NaN", "None", "4"], None, [0] * 7 + [4]),
    ],
)
def test_numbers_as_people_write_them(tmp_path, separator, cells, decimal, expected):
    assert prices(tmp_path, separator, cells, decimal=decimal) == expected


@pytest.mark.parametrize(
    ("separator", "cells", "message"),
    [
        (";", ["3", "1.250", "12.000"], "data row 2: column 'price' holds '1.250', which is ambiguous.*--decimal"),
        (",", ["1,250"], "holds '1,250', which is ambiguous"),
        (";", ["2,5", "3", "2.5"], "data row 3: column 'price' holds '2.5', but must be .* 1234,5"),
        (";", ["2.5", "3", "2,5"], "data row 3: column 'price' holds '2,5', but must be .* 1234.5"),
    ],
)
def test_a_decimal_mark_is_never_guessed(tmp_path, separator, cells, message):
    with pytest.raises(BadInput, match=message):
        prices(tmp_path, separator, cells)


def test_lists_of_one_length_and_words_for_missing_stay_categories(tmp_path):
    found = read(write(tmp_path / "log.csv", ",label,column01\n0,1,a|b|c\n1,0,NULL|NA|\\N\n"), [])
    assert list(found.bags) == ["column01"]
    assert found.bags["column01"][0].tolist() == hr.hash_ids(["a", "b", "c", "NULL", "NA", "\\N"], 2**48).tolist()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.upper().replace(",", ";").replace("\n", "\r\n\r\n"),
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
        lambda text: text.replace("\n7,", "\n7.0,", 1).replace("\n7,", "\n\uff17,", 1),
        lambda text: text.replace(" 08:00", "T09:00:00+01:00"),
    ],
)
def test_purchases_as_people_save_them(tmp_path, saved):
    text = "user,item,timestamp\n7,b,2024-03-01 08:00\n8,a,2024-01-01 08:00\n7,c,2024-01-02 08:00\n7,a,2024-02-01 08:00"
    (tmp_path / "purchases.csv").write_bytes(saved(text).encode())
    found = histories.read(tmp_path / "purchases.csv")
    assert (found.items.tolist(), found.offsets.tolist(), len(found.item_names)) == ([2, 0, 1, 0], [0, 3, 4], 3)


def test_criteos_layout(tmp_path):
    rows = [["1", *map(str, range(13)), *["68fd1e64"] * 26], ["0", *[""] * 13, "1e5", *[""] * 25]]
    (tmp_path / "day_0").write_text("".join("\t".join(row) + "\n" for row in rows))
    log = read(tmp_path / "day_0", click_log.CRITEO_DENSE, names=click_log.CRITEO_COLUMNS)
    assert log.labels.tolist() == [1, 0]
    np.testing.assert_allclose(log.dense, [np.log1p(np.arange(13)), np.zeros(13)], rtol=1e-6)
    assert [offsets.tolist() for _, offsets in log.bags.values()] == [[0, 1, 2]] + [[0, 1, 1]] * 25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "click"), "no column 'label'; its header names 'click', 'price'"),
        (CLEAN.replace("2.5", "2.5 kg"), "data row 1: column 'price' holds '2.5 kg'"),
        (CLEAN.replace("\n0,,", "\n-1,,"), "data row 3: column 'label' holds '0', but .* not a mixture"),
        (CLEAN.replace("-3", "inf"), "data row 3: column 'price' holds 'inf'"),
        (CLEAN.replace("\n0,,", "\n2,,"), "data row 2: column 'label' holds '2', but must be 0 or 1"),
        (CLEAN.replace("\n0,,", "\n,,"), "data row 2: column 'label' is empty"),
        (CLEAN + "1,2\n0,1,a,b\n", "line 5: Expected Number of Columns: 4 Found: 2"),
        (CLEAN.replace("Café", "Caf\udce9"), "(?i)utf-8|unicode"),
        (CLEAN + " \n1,2,3,4,5\n", "line 6: Expected Number of Columns: 4 Found: 5"),
        (CLEAN.replace("Café", '"Café'), "a quote that is not closed"),
        (CLEAN.replace("\n", "\r\n", 2), "one kind of line ending"),
        ("", "log.csv is empty"),
        ("label,price,item,label\n1,2,a,1\n0,3,b,0\n", "more than one column 'label'"),
        ('"label";"price";"item";" Label"\n1;2;a;1\n0;3;b;0\n', "more than one column 'label'"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(write(tmp_path / "log.csv", text))


@pytest.mark.parametrize("second", ["label", "Label"])
def test_a_second_label_in_parquet_is_not_taken_for_a_feature(tmp_path, second):
    columns = [[1, 0], [2.0, 3.0], ["a", "b"], [1, 0]]
    pq.write_table(pa.table(columns, ["label", "price", "item", second]), tmp_path / "log.parquet")
    with pytest.raises(BadInput, match="more than one column 'label'"):
        read(tmp_path / "log.parquet")


def test_a_feature_may_be_named_like_a_second_label(tmp_path):
    assert list(read(write(tmp_path / "log.csv", CLEAN.replace("basket", "label_1"))).bags) == ["item", "label_1"]


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    (tmp_path / "log.txt").write_text(CLEAN.replace(",", "\t"), encoding)
    with pytest.raises(BadInput, match=r"UTF-8 text \(see --encoding\)"):
        read(tmp_path / "log.txt")
    assert_is_the_clean_log(read(tmp_path / "log.txt", encoding=encoding))


@pytest.mark.parametrize("name", ["log.csv.gz", "log.csv.zst", "log.parquet"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    rows = duckdb.sql("SELECT range % 2 AS label, range AS price, hash(range) AS item FROM range(30000)")
    (rows.write_parquet if name.endswith("parquet") else rows.write_csv)(str(path := tmp_path / name))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(BadInput, match=f"{name} is not"):
        read(path)


def test_a_file_whose_rows_are_all_broken_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.delattr("hotrow.examples.files.blocks_of")
    with pytest.raises(BadInput, match="line 2: Expected Number of Columns: 3 Found: 4; the header names 'label'"):
        read(write(tmp_path / "log.csv", CLEAN.replace(",basket", "").replace("Café,", "Café,c")))


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(BadInput, match="has no files"):
        read(tmp_path)
