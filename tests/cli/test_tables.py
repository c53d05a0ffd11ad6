import pandas as pd
import pytest

from vae_eval.data.io.files import read_numbers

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
    pd.testing.assert_frame_equal(read_numbers(tmp_path / "t.csv"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "No columns"),
        (b"My shifts\n,a,b\nA,1,2\n", "3 fields, and the header has 1"),
        (b",a,b\nA,1,2\nB,1\n", "row 'B' has '' for 'b'"),
        (b",a,b\nA,1,2\nB,0,5,2\n", "line 3"),
        (b",a,b\nA,1,high\n", "row 'A' has 'high' for 'b'"),
        (b",a,b\nA,1,TRUE\n", "row 'A' has 'True' for 'b'"),
        (b',a,b\nA,1,"0,5"\n', "row 'A' has '0,5' for 'b'"),
        (b",a,b\nA,0,5,2\n", "4 fields, and the header has 3"),
        (b",a,b\nA,1,\n", "row 'A' has '' for 'b'"),
        (",a,b\nA,1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_numbers(tmp_path / "t.csv")


def test_names_stay_as_written(tmp_path):
    (tmp_path / "t.csv").write_text(",A,A,NA\n007,1,2,3\n007,4,5,6\n")
    table = read_numbers(tmp_path / "t.csv")
    assert list(table.columns) == ["A", "A", "NA"] and list(table.index) == ["007", "007"]
