"""A table gives the same rows however it was saved, or one message that names the cause."""

import csv
import gzip
import json
import random
import tracemalloc
from datetime import date
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from launcher import UserError
from launcher.batch.reader import Reader
from launcher.batch.records import Columns
from launcher.batch.row_parser import RowParser

ROWS = [{"product": "Kettle", "text": 'Très "bien", 1;2\nreally'}, {"product": "007", "text": "NA"}]
BODY = 'Kettle,"Très ""bien"", 1;2\nreally"\n007,NA\n'
CSV = "product,text\n" + BODY


def read(tmp_path, content, name="in.csv", columns=("text",)):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    reader = Reader(path, Columns(columns, "Mend it."))
    rows = list(reader)
    assert reader.count == len(rows)
    return rows


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n007,NA\n", "\r\n007,NA"),
        'product,text\rKettle,"Très ""bien"", 1;2\nreally"\r007,NA\r',
        'product;text\nKettle;"Très ""bien"", 1;2\nreally"\n007;NA\n',
        'sep=:\nproduct:text\nKettle:"Très ""bien"", 1;2\nreally"\n007:NA\n',
        'product\ttext\nKettle\t"Très ""bien"", 1;2\nreally"\n007\tNA\n',
        'product, text\nKettle, "Très ""bien"", 1;2\nreally"\n007, NA\n',
        'product,text,\nKettle,"Très ""bien"", 1;2\nreally",\n007,NA,\n,,\n',
        'product,text\nKettle,"Très ""bien"", 1;2\nreally",\n007,NA,\n',
        '"product ","text "\n' + BODY,
        "Reviews; all of them,\n,\n" + CSV,
        "Text,\n\n" + CSV,
        "Text,\n,\n" + CSV,
        "Text\nMade today\n" + CSV,
        "# Exported: today, at noon, by me\n" + CSV,
        CSV.replace("007", "\n  \n,\n007"),
        CSV.replace("007", "\ufeffproduct,text\n007"),
    ],
    ids=ascii,
)
def test_a_table_as_it_is_saved(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize("separator", ",;\t|")
def test_any_cells_that_pythons_writer_saves_come_back(tmp_path, separator):
    pick = random.Random(0)
    rows = [{key: "x".join(pick.choices(',;\t|"\n\r \\é', k=3)) for key in ("a", "text", "b")} for _ in range(300)]
    with (path := tmp_path / "in.CSV").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path, path.read_bytes(), path.name) == rows


def test_one_column_keeps_its_commas_and_semicolons(tmp_path):
    rows = read(tmp_path, 'text\nyes, but\n"a;b"\nc;d\ntext\n')
    assert [row["text"] for row in rows] == ["yes, but", "a;b", "c;d", "text"]


def test_a_tsv_file_without_quoting_keeps_its_quotes(tmp_path, caplog):
    rows = read(tmp_path, 'n\ttext\n1\t"Good" he said\n2\t"Fine"\n', "in.tsv")
    assert [row["text"] for row in rows] == ['"Good" he said', '"Fine"'] and caplog.text.count("line 2") == 1


def test_two_stray_quotes_of_a_tsv_file_do_not_join_rows(tmp_path):
    rows = read(tmp_path, 'n\ttext\n1\t"Good\n2\t5"\n', "in.tsv")
    assert [row["text"] for row in rows] == ['"Good', '5"']


def test_no_cell_is_lost_for_want_of_a_name(tmp_path):
    assert read(tmp_path, ",text,a,a\n0,text,1,2\n") == [
        {"(column 1)": "0", "text": "text", "a": "1", "a (column 4)": "2"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "n,text\n1,a\n2,yes, but\n", "Line 3 .* 3 cells, and the header has 2"),
        ("in.csv", "n,text,note\n1,a,\n2,yes, but,\n", "Line 3 .* 4 cells"),
        ("in.csv", "n,text\n1,two\nlines\n", "Line 3 .* 1 cell,"),
        ("in.csv", 'n,text\n1,"open\n2,b\n', "line 2 .* quote"),
        ("in.csv", 'n,text\n1,"open\n2,"b"\n', "line 2 .* quote"),
        ("in.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("in.csv", "Title\nn;texts\n1;a, b\n", "no column 'text'. Its columns are 'n', 'texts'. Did you mean 'texts'"),
        ("in.csv", "1,a\n2,b\n", "no column 'text'"),
        ("in.csv", "n,type\n1,text\n2,image\n", "no column 'text'. Its columns are 'n', 'type'"),
        ("in.csv", "name,type\na,text\nb,text\n", "no column 'text'"),
        ("in.csv", "n,text\n1,a\ntext,n\nb,2\n", "Line 3 .* another order"),
        ("in.csv", CSV.encode("cp1252"), "CSV UTF-8"),
        ("in.csv", CSV.encode("utf-16"), "CSV UTF-8"),
        ("in.csv", '{"text": "a"}\n', "holds JSON"),
        ("in.txt", CSV, "no row that can be read.* must end in .csv"),
        ("in.xlsx", b"PK\x03\x04", "workbook"),
        ("in.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip"),
        ("in.jsonl", b"PAR1\0", "is a Parquet file"),
        ("in.parquet", b"PAR1\0", "as Parquet"),
        ("in.jsonl", '{"body": "a"}\n' * 3, "no column 'text'. Its columns are 'body'"),
        ("in.jsonl", json.dumps(ROWS), "must end in .* .json"),
        ("in.json", json.dumps({"data": ROWS}, indent=1), "a list of rows"),
        ("in.json", '{"text": {"0": "a", "1": "b"}}', "by column"),
        ("in.json", '{"text": {"5": "a"}, "n": {"5": 1}}', "by column"),
        ("in.json", '{"text": ["a", "b"], "n": [1, 2]}', "by column"),
        ("in.json", '[{"text": "a"},\n{"text": "b"},\n]', "line 3"),
        ("in.json", '[{"text": "a"}', "the end"),
        ("in.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows"),
        ("in.json", "[" * 100_000, "nested"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_read_gets_one_message(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content, name)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list(tmp_path, indent):
    rows = [*ROWS * 2000, {"text": "long " * 50_000}]
    assert read(tmp_path, "\ufeff" + json.dumps(rows, indent=indent), "in.json") == rows
    assert read(tmp_path, " [ ] ", "in.json") == []
    assert read(tmp_path, "\n".join(map(json.dumps, ROWS)), "in.json") == ROWS


def test_pythons_nan_is_an_empty_cell(tmp_path):
    empty, bad = read(tmp_path, '[{"text": "a", "n": NaN}, {"text": "a", "n": Infinity}]', "in.json")
    assert empty == {"text": "a", "n": None} and "Infinity" in bad.error


def test_a_requests_structs_do_not_gain_the_fields_of_other_rows(tmp_path):
    rows = [{"text": "a", "tools": [{"properties": {name: {"type": "string"}}}]} for name in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "in.parquet")
    assert read(tmp_path, path.read_bytes(), path.name) == rows


def test_a_row_from_a_spreadsheet_may_have_capitals_and_lists_as_text():
    talk = [{"role": "user", "content": "a"}]
    plain, chat = RowParser().prompts(enumerate([{"Prompt": "a"}, {"messages": json.dumps(talk)}]))
    assert (plain.text, chat.messages) == ("a", talk)


def test_custom_id_without_a_body_is_no_prompt(tmp_path):
    (path := tmp_path / "in.csv").write_text("custom_id,text\n1,a\n")
    with pytest.raises(UserError, match="add a template"):
        Reader(path, RowParser().columns)


def test_a_key_that_comes_twice_fails_its_row(tmp_path):
    bad, good = read(tmp_path, '{"text": [{"role": "system", "role": "user"}]}\n{"text": "a"}', "in.jsonl")
    assert "Line 1" in bad.error and "'role' twice" in bad.error and good == {"text": "a"}


def test_parquets_values_become_json(tmp_path):
    columns = {
        "text": pyarrow.array([b"bytes", None]),
        "stars": pyarrow.array([4.1, float("nan")], pyarrow.float32()),
        "price": [Decimal("1.10"), None],
        "day": [date(2024, 2, 1), None],
        "at": pyarrow.array([10**9 + 1, None], pyarrow.timestamp("ns")),
        "image": [{"bytes": b"\xff"}, None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "in.parquet")
    values = ["bytes", 4.1, "1.10", "2024-02-01", "1970-01-01T00:00:01", {"bytes": "/w=="}]
    assert read(tmp_path, path.read_bytes(), path.name) == [
        dict(zip(columns, values, strict=True)),
        dict.fromkeys(columns),
    ]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_memory_does_not_grow_with_the_rows(tmp_path, suffix):
    def peak(count):
        texts, path = [random.Random(n).randbytes(2000).hex() for n in range(count)], tmp_path / f"{count}{suffix}"
        if suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, write_batch_size=16)
        else:
            path.write_text(
                "\n".join(["text", *texts]) if suffix == ".csv" else json.dumps([{"text": t} for t in texts])
            )
        tracemalloc.start()
        arrow = max(pyarrow.total_allocated_bytes() for _ in Reader(path, Columns(("text",), "")))
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return arrow + python

    assert peak(800) * 1.5 > peak(3200)


def test_the_cells_of_a_rows_own_fields_are_typed_or_left_to_be_refused(tmp_path):
    talk = [{"role": "user", "content": "a"}]
    content = f"Prompt;Max Tokens;temperature\n7;12;0,7\n{json.dumps(talk)};1.000;1.000\n{talk};;\n[1];1,200;\n"
    rows = enumerate(read(tmp_path, content, columns=("prompt",)))
    plain, chat, pythons, listed = RowParser(("max_tokens", "temperature")).prompts(rows)
    assert (plain.text, plain.settings) == ("7", {"max_tokens": 12, "temperature": 0.7})
    assert (chat.messages, chat.settings) == (talk, {"max_tokens": "1.000", "temperature": 1})
    assert "not JSON" in pythons.error and (listed.text, listed.settings) == ("[1]", {"max_tokens": "1,200"})


def test_every_unused_field_of_a_row_is_named_once(caplog):
    list(RowParser().prompts(enumerate([{"prompt": "a", "one": 1, "two": 2}, {"prompt": "a", "two": 2, "three": 3}])))
    assert [caplog.text.count(f"'{name}'") for name in ("one", "two", "three")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Product name}: {text}", "Tea: {n} \\1"),
        ("{ product NAME }{empty}.{n}{tags}", 'Tea.1.5["é"]'),
        ('As {"a": {"b": {n}}}, not {}', 'As {"a": {"b": 1.5}}, not {}'),
        ("{{text}} {{{n}}}", "{text} {1.5}"),
        ('{Is it "hot"?} as {a: "b"}', 'no as {a: "b"}'),
    ],
)
def test_a_template_is_filled_with_cells_as_text(template, expected):
    row = {"Product name": "Tea", "text": "{n} \\1", "n": 1.5, "empty": None, "tags": ["é"], 'Is it "hot"?': "no"}
    filled, lacking = RowParser(template=template).prompts(enumerate([row, {"other": 1}]))
    assert (filled.text, filled.input) == (expected, row) and "has no field" in lacking.error
