import gzip

import duckdb
import numpy as np
import pytest

import hotrow as hr
from hotrow.examples import click_log, histories
from hotrow.examples.files import BadInput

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
}


def assert_is_the_clean_log(log):
    assert log.labels.tolist() == [1, 0, 0]
    np.testing.assert_allclose(log.dense, [[np.log(3.5)], [0], [-np.log(4)]], rtol=1e-6)
    expected = {"item": (["007", "Café", "7"], [0, 1, 2, 3]), "basket": (["a", "b", "b"], [0, 2, 2, 3])}
    assert {name: (ids.tolist(), offsets.tolist()) for name, (ids, offsets) in log.bags.items()} == {
        name: (hr.hash_ids(values, 2**48).tolist(), offsets) for name, (values, offsets) in expected.items()
    }


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    path = tmp_path / "day=1" / name
    path.parent.mkdir()
    (path.parent / "it's a neighbour; DROP.csv").write_text(CLEAN)
    contents = SAVED_AS[name].encode()
    path.write_bytes(gzip.compress(contents) if name.endswith(".gz") else contents)
    assert_is_the_clean_log(click_log.read(path, "label", ["price"], criteo=False))


def test_parquet_with_typed_and_list_columns(tmp_path):
    rows = "(true, 2.5, '007', ['a', 'b']), (false, NULL, 'Café', NULL), (false, -3, '7', ['b'])"
    duckdb.sql(f"FROM (VALUES {rows}) log(label, price, item, basket)").write_parquet(str(tmp_path / "log.parquet"))
    assert_is_the_clean_log(click_log.read(tmp_path / "log.parquet", "label", ["price"], criteo=False))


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
    log = click_log.read(tmp_path / "day_0", "label", [], criteo=True)
    assert log.labels.tolist() == [1, 0]
    np.testing.assert_allclose(log.dense, [np.log1p(np.arange(13)), np.zeros(13)], rtol=1e-6)
    assert [offsets.tolist() for _, offsets in log.bags.values()] == [[0, 1, 2]] + [[0, 1, 1]] * 25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "click"), "no column 'label'; its header names 'click', 'price'"),
        (CLEAN.replace(",", ";").replace("2.5", "2,5"), "data row 1: column 'price' holds '2,5'"),
        (CLEAN.replace("-3", "inf"), "data row 3: column 'price' holds 'inf'"),
        (CLEAN.replace("\n0,,", "\n2,,"), "data row 2: column 'label' holds '2', but must be 0 or 1"),
        (CLEAN.replace("\n0,,", "\n,,"), "data row 2: column 'label' is empty"),
        (CLEAN + "1,2\n" + CLEAN, "line 5: Expected Number of Columns: 4 Found: 2"),
        ("Clicks in May\n" + CLEAN, "header.* 'clicks in may'"),
        ("sep=,\n" + CLEAN, "the first line must be the header, and names 'sep='"),
        (CLEAN.replace("Café", "Caf\udce9"), "(?i)utf-8|unicode"),
        (CLEAN.replace("\n", "\r\n", 2), "one kind of line ending"),
        ("label,price\n1,2\n", "no categorical column"),
        ("label,price,user\n", "has no data rows"),
        ("", "log.csv is empty"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "log.csv").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(BadInput, match=message):
        click_log.read(tmp_path / "log.csv", "label", ["price"], criteo=False)


def test_a_spreadsheets_unicode_text_is_named(tmp_path):
    (tmp_path / "log.txt").write_text(CLEAN.replace(",", "\t"), "utf-16")
    with pytest.raises(BadInput, match="UTF-8"):
        click_log.read(tmp_path / "log.txt", "label", ["price"], criteo=False)


def test_a_folder_is_not_called_missing(tmp_path):
    with pytest.raises(BadInput, match="is a folder or a pipe"):
        click_log.read(tmp_path, "label", [], criteo=False)
