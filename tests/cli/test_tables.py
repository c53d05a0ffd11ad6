import pandas as pd
import pytest

from vae_eval.data.io.tables import read_predictions, read_table

EXPECTED = pd.DataFrame([[0.5, -1.0], [1e-3, 2.0]], ["NA", "γ+B"], ["1", "TP53"])


@pytest.mark.parametrize(
    "text",
    [
        ",1,TP53\nNA,0.5,-1\nγ+B,1e-3,2\n",
        '\ufeff"name","1","TP53"\r\n"NA",0.5,-1\r\n\r\n"γ+B",0.001,2\r\n,,\r\n',
        "name;1;TP53;\nNA;0,5;-1;\nγ+B;0,001;2;",
        "1\tTP53\nNA\t0.5\t-1\nγ+B\t0.001\t2\n",
        "name;1;TP53\nNA;0.5;-1\nγ+B;0,001;2\n",
        "\nname, 1, TP53\nNA , 0.5, -1\nγ+B, 0.001, 2\n",
    ],
)
def test_tables_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.csv"), EXPECTED, check_names=False)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "No columns"),
        (b"Shifts\n,a,b\nA,1,2\n", "no title above"),
        (b",a,b\nA,1,2\nB,1\n", "row 'B' has '' for 'b'"),
        (b",a,b\nA,1,2\nB,0,5,2\n", "line 3"),
        (b",a,b\nA,1,high\n", "row 'A' has 'high' for 'b'"),
        (b",a,b\nA,1,TRUE\n", "row 'A' has 'TRUE' for 'b'"),
        (b',a,b\nA,1,"0,5"\n', "row 'A' has '0,5' for 'b'"),
        (b",a,b\nA,0,5,2\n", "4 fields, and the header has 3"),
        (b",a,b\nA,1,\n", "row 'A' has '' for 'b'"),
        (",a,b\nA,1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_table(tmp_path / "t.csv")


def test_names_stay_as_written(tmp_path):
    (tmp_path / "t.csv").write_text(",A,A,NA\n007,1,2,3\n007,4,5,6\n")
    table = read_table(tmp_path / "t.csv")
    assert list(table.columns) == ["A", "A", "NA"] and list(table.index) == ["007", "007"]


PAIRS = pd.MultiIndex.from_tuples([("IFN", "B"), ("IFN", "CD4 T")], names=["condition", "type"])
BY_GROUP = pd.DataFrame([[0.5, -1.0], [1e-3, 2.0]], PAIRS, ["MT-CO1", "TP53"])
FLAT = BY_GROUP.reset_index()
WRITERS = {
    "index.csv.gz": BY_GROUP.to_csv,
    "numbered.tsv.bz2": lambda path: FLAT.to_csv(path, sep="\t"),
    "labels_last.csv": lambda path: FLAT.iloc[:, [2, 3, 0, 1]].to_csv(path, index=False),
    "index.parquet": BY_GROUP.to_parquet,
    "columns.parquet": FLAT.to_parquet,
    "merged_cells.xlsx": BY_GROUP.to_excel,
    "numbered.xlsx": FLAT.to_excel,
    "write_table.txt": lambda path: path.write_text(
        '"condition" "type" "MT-CO1" "TP53"\n"1" "IFN" "B" 0.5 -1\n"2" "IFN" "CD4 T" 0.001 2\n'
    ),
    "write_csv2.csv": lambda path: path.write_text(
        '"";"condition";"type";"MT-CO1";"TP53"\n"1";"IFN";"B";0,5;-1\n"2";"IFN";"CD4 T";0,001;2\n'
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_perturbation_and_a_group_are_read_from_any_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    pd.testing.assert_frame_equal(read_table(tmp_path / name, ["condition", "type"]), BY_GROUP)
    if name != "labels_last.csv":
        pd.testing.assert_frame_equal(read_table(tmp_path / name, ["named", "otherwise"]), BY_GROUP)


@pytest.mark.parametrize(("name", "words"), [("t.rds", "write.csv"), ("t.xlsx", "cannot be read"), ("t.csv.gz", "CSV")])
def test_other_and_damaged_files_are_refused(tmp_path, name, words):
    (tmp_path / name).write_text("cut short")
    with pytest.raises(ValueError, match=words):
        read_predictions(tmp_path / name)
