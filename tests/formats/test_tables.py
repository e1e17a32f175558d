"""Tables as people save them give the clean file's values, or an error that names the cause."""

import csv
import datetime
import json
import zipfile

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.formats.reading import concatenated
from sardonyx.formats.tables.files import TableOptions, open_table
from sardonyx.formats.tables.inputs import TableInputs
from sardonyx.formats.tables.numbers import NumberReader
from sardonyx.formats.tables.results import columns_of, writing_table
from tests.support.models import parse

NAMED = "float[n, 1] income, int64[n] age, string[n, 1] zip_code"
CLEAN = "income,age,zip code\n1234.5,34,01234\n,51,75001\n880.125,9,\n"
EXPECTED = {"income": [[1234.5], [np.nan], [880.125]], "age": [34, 51, 9], "zip_code": [["01234"], ["75001"], [""]]}


def inputs_of(signature, body=""):
    first = signature.split("]")[1].split(",")[0]
    return TableInputs(load(parse(f"m ({signature}) => (y) {{ {body or f'y = Identity({first})'} }}")).graph)


def read(path, signature=NAMED, body="", size=2, **options):
    inputs = inputs_of(signature, body)
    with open_table(path, inputs.names, TableOptions(**options)) as table:
        columns = inputs.match(table.header)
        return concatenated([inputs.of_rows(rows, columns) for rows in table.batches(size)])


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.csv"):
        path = tmp_path / name
        if isinstance(content, list):
            book = openpyxl.Workbook()
            for row in content:
                book.active.append(row)
            book.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace("1234.5", "1.2345E3").replace(",34", ",34.0").replace("\n,", "\nN/A,"),
        CLEAN.replace(",", " , ").replace("01234", '"01234"'),
        CLEAN.upper(),
        "Customers, by age\n\n" + CLEAN,
        "sep=;\nExported;today;\n;;\n" + CLEAN.replace(",", ";") + ";;\n;;\n",
        CLEAN.replace("\n,", "\n\n  \n,"),
        CLEAN.replace("\n", ",\n"),
        ",zip code,note,age,income\n0,01234,a,34,1234.5\n1,75001,b,51,\n2,,c,9,880.125",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_values(content, saved):
    np.testing.assert_equal({name: each.tolist() for name, each in read(saved(content)).items()}, EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "about 5,1,a\n", "line 5: column 'income' holds 'about 5', which is no number"),
        (CLEAN + "1_0,1,a\n", "line 5: column 'income' holds '1_0'"),
        (CLEAN + "1e60,1,a\n", "does not fit float32"),
        (CLEAN + "1,1.5,a\n", "column 'age' holds '1.5', which does not fit int64"),
        (CLEAN + "1,1.23457E+11,a\n", "column 'age' holds '1.23457E.11', which has lost its last digits"),
        (CLEAN + "1,,a\n", "line 5: column 'age' has no value"),
        (CLEAN + '"1,5",1,a\n', "holds '1,5', but the decimal mark is a point, as in '1234.5'"),
        (CLEAN + '"1,234",1,a\n', "holds '1,234', whose comma may mark decimals or thousands"),
        ("income;age;zip code\n1.234;1;a\n", "holds '1.234', whose point may mark decimals or thousands"),
        (CLEAN + "1,5,1,a\n", "line 5 has 4 cells, but the header has 3"),
        (CLEAN + "1,5\n", "line 5 has 2 cells"),
        (CLEAN + '1,5,"open\n2,6,b\n3,7,"c"\n', "line 5: a quote is misplaced or not closed"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        ("id,income,age,zip code\na,1,2,x\nTotal,1,2,\n", "line 3 begins with 'Total'"),
        (CLEAN.replace("income", "incomes"), "no column 'income'; did you mean 'incomes'"),
        ("income,age,zip code,Zip-Code\n1,2,a,b\n", "2 columns named 'zip_code'"),
        (CLEAN.replace("01234", "Köln").encode("cp1252"), "save it as UTF-8, or give its --encoding"),
        ("income,age,zip code\n", "has a header, but no rows"),
        ("\n", "is empty"),
    ],
)
def test_what_is_damaged_or_ambiguous_is_named(content, message, saved):
    with pytest.raises(sx.Error, match=message):
        read(saved(content))


def test_options_settle_what_a_file_leaves_open(saved):
    path = saved("income;age;zip code\n1.234;1.000;Köln\n".encode("utf-16"))
    values = read(path, decimal=",", encoding="utf-16")
    assert [each.item() for each in values.values()] == [1234, 1000, "Köln"]
    assert read(path, decimal=".", encoding="utf-16")["age"] == 1


def test_a_later_column_can_show_the_decimal_mark(saved):
    assert read(saved("a;b\n1,250;0,5\n"), "float[n, 2] x")["x"].tolist() == [[1.25, 0.5]]


def test_a_matrix_takes_all_columns_in_order(saved):
    for content in ("b,a,x\n1,2,3\n", "Title\n\n,b,a,c\n7,1,2,3\n", "0,1,2\n1,2,3\n"):
        assert read(saved(content), "float[n, 3] X")["X"].tolist() == [[1, 2, 3]]
    with pytest.raises(sx.Error, match=r"takes 3 columns in order, but .* gives 4: 'id', 'a', 'b', 'c'"):
        read(saved("id,a,b,c\n0,1,2,3\n"), "float[n, 3] X")


def test_a_first_row_of_numbers_is_neither_lost_nor_guessed(saved):
    path = saved("400,410\n1,2\n")
    with pytest.raises(sx.Error, match="line 1 should be the header, but holds the number '400'"):
        read(path, "float[n, 2] x")
    assert read(path, "float[n, 2] x", header=False)["x"].tolist() == [[400, 410], [1, 2]]
    assert read(path, "float[n, 2] x", header=True)["x"].tolist() == [[1, 2]]


def test_a_lone_column_keeps_its_missing_values_and_large_integers(saved):
    np.testing.assert_equal(read(saved('x\n1\n""\n3\n'), "float[n] x")["x"], [1, np.nan, 3])
    assert read(saved(f"x\n{2**62 + 1}\n{2**62 + 3}.0\n"), "int64[n] x")["x"].tolist() == [2**62 + 1, 2**62 + 3]


def test_strings_are_spelled_as_the_models_encoder_knows_them(saved):
    body = 'y = ai.onnx.ml.OneHotEncoder<cats_strings = [" Private", "NA", "nan"]>(job)'
    path = saved("job,other\nPrivate,1\n,1\nNA,1\nn/a,1\nnew,1\n")
    assert read(path, "string[n] job", body)["job"].tolist() == [" Private", "nan", "NA", "nan", "new"]


def test_a_category_is_found_without_its_leading_zeros_unless_two_would_fit(saved):
    body = 'y = ai.onnx.ml.OneHotEncoder<cats_strings = ["01234", "07", "007"]>(code)'
    assert read(saved("code\n1234\n7\n07\n"), "string[n] code", body)["code"].tolist() == ["01234", "7", "07"]


def test_a_long_text(saved):
    text = "a word, " * 20_000 + "the end"
    assert read(saved(f'id,text\n1,"{text}"\n'), "string[n] text")["text"].tolist() == [text]


def test_a_key_that_only_late_lines_have(saved):
    path = saved("\ufeff" + '{"a": 1}\n' * 200 + '{"a": 2, "b": 3}\n', "a.jsonl")
    np.testing.assert_equal(read(path, "float[n] a, float[n] b", size=64)["b"], [np.nan] * 200 + [3])


def test_json_lines(saved):
    rows = [
        {"income": 1234.5, "age": 34, "zip code": "01234"},
        {"age": "51", "zip code": 75001},
        {"Income": 880.125, "age": 9.0, "zip code": None},
    ]
    text = "\n".join(map(json.dumps, rows))
    np.testing.assert_equal({name: each.tolist() for name, each in read(saved(text, "a.jsonl")).items()}, EXPECTED)
    with pytest.raises(sx.Error, match="line 4 is not one JSON object"):
        read(saved(text + '\n{"age": 1', "a.jsonl"))
    with pytest.raises(sx.Error, match=r"line 1: .* half of a Unicode character"):
        read(saved('{"x": "cut \\ud83d"}', "a.jsonl"), "string[n] x")
    assert read(saved('{"x": [1, 2], "id": 3, "a": 4}', "a.jsonl"), "float[n, 2] x")["x"].tolist() == [[1, 2]]


def test_parquet(tmp_path):
    columns = {"income": [1234.5, None, 880.125], "age": [34, 51, 9], "zip code": ["01234", "75001", None]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a [1].parquet")
    np.testing.assert_equal({name: each.tolist() for name, each in read(path).items()}, EXPECTED)
    pyarrow.parquet.write_table(pyarrow.table(columns | {"age": [34, 51, None]}), path)
    with pytest.raises(sx.Error, match="row 3: column 'age' has no value"):
        read(path)


def test_a_workbook(saved):
    rows = [
        ["Customers"],
        [],
        [None, "Income", "Age", "Zip code"],
        [None, 1234.5, 34, 1234],
        [None, "#N/A", "51", 75001],
    ]
    book = openpyxl.load_workbook(path := saved([*rows, [None, 880.125, 9]], "a.xlsx"))
    book.active["D4"].number_format = "00000"
    book.create_sheet("Notes", 0).append(["about this file"])
    book.save(path)
    np.testing.assert_equal({name: each.tolist() for name, each in read(path).items()}, EXPECTED)
    assert len(read(path, "float[n, 3] x")["x"]) == 3
    book.create_sheet("Other").append(["a", "b"])
    book.save(path)
    with pytest.raises(sx.Error, match="has the sheets 'Notes', 'Sheet', 'Other': choose one with --sheet"):
        read(path, "float[n, 3] x")
    assert read(path, "float[n, 3] x", sheet="sheet")["x"][0].tolist() == [1234.5, 34, 1234]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("=A2*2", "a formula that no"), ("#DIV/0!", "the error #DIV/0!"), (datetime.date(2024, 1, 2), "no number")],
)
def test_a_workbooks_cell_without_a_number_is_named(cell, message, saved):
    with pytest.raises(sx.Error, match=f"row 3: column 'b' holds .*{message}"):
        read(saved([["a", "b"], [1, 2], [3, cell]], "a.xlsx"), "float[n, 2] x")


def test_a_formula_gives_its_stored_result(saved, tmp_path):
    source = saved([["a", "b"], [1, 2], [3, "=A3*2"]], "a.xlsx")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path := tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</f><v />", b"</f><v>6</v>").replace(b"<v></v>", b"<v>6</v>"))
    assert read(path, "float[n, 2] x")["x"].tolist() == [[1, 2], [3, 6]]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_damaged_file(suffix, saved):
    with pytest.raises(sx.Error, match="cannot read"):
        read(saved(CLEAN, f"a{suffix}"))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.decimals(-(10**7), 10**7, places=3), min_size=1, max_size=4), st.sampled_from(".,"), st.booleans())
def test_a_number_is_read_rightly_or_refused(numbers, mark, is_grouped):
    texts = [format(number.normalize(), ",f" if is_grouped else "f") for number in numbers]
    texts = [text.translate(str.maketrans(".,", ",.")) for text in texts] if mark == "," else texts
    assert [float(NumberReader(mark).read(text)) for text in texts] == list(map(float, numbers))
    reader = NumberReader(prefers_point=False)
    reader.observe([texts])
    for text, number in zip(texts, numbers, strict=True):
        try:
            assert float(reader.read(text)) == float(number)
        except ValueError as error:
            assert "decimals or thousands" in str(error)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_written_results_read_back(suffix, tmp_path):
    scores = np.array([[0.1, np.nan], [1e-30, -3]], np.float32)
    values = {"label": np.array(['a,\n"b"', "007"], object), "id": np.array([2**62 + 1, -1]), "p": scores}
    with writing_table(path := tmp_path / f"out{suffix}") as append:
        append(columns_of(values))
        append(columns_of(values))
    back = read(path, "string[n] label, int64[n] id, float[n] p_0, float[n] p_1")
    np.testing.assert_equal(back, concatenated([columns_of(values)] * 2))


def test_a_row_of_labels_and_a_sequence_of_scores_become_columns():
    """As skl2onnx writes a QuadraticDiscriminantAnalysis and a MultiOutputClassifier."""
    values = {"label": np.array([[4, 5, 6]]), "p": [np.eye(3, 2), np.ones((3, 1))]}
    np.testing.assert_equal(
        columns_of(values, 3), {"label": [4, 5, 6], "p_0_0": [1, 0, 0], "p_0_1": [0, 1, 0], "p_1": [1, 1, 1]}
    )


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    columns = {"=name": np.array(["=1+1", "@SUM(A1)", "-1", "<=50K"], object)}
    for name in ("out.csv", "out.xlsx"):
        with writing_table(tmp_path / name) as append:
            append(columns)
    lines = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert [cell for (cell,) in lines] == ["'=name", "'=1+1", "'@SUM(A1)", "-1", "<=50K"]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ("=name", *columns["=name"])]
