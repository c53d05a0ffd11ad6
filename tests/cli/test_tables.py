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
        "\nname, 1, TP53\nNA , 0.5, -1\nγ+B, 0.001, 2\n",
    ],
)
def test_tables_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    pd.testing.assert_frame_equal(read_numbers(tmp_path / "t.csv"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no table"),
        (b"My shifts\n,a,b\nA,1,2\n", "line 2"),
        (b",a,b\nA,1,2\nB,1\n", "line 3"),
        (b",a,b\nA,1,2\nB,0,5,2\n", "line 3"),
        (b",a,b\nA,1,high\n", "line 2.*'high'"),
        (b",a,b\nA,1,\n", "line 2"),
        (",a,b\nA,1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(tmp_path, content, words):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_numbers(tmp_path / "t.csv")
