"""Tests of the CSV and LaTeX writers."""

import csv
import os

import pytest

from soda_jax import SodaError
from soda_jax.evaluation.tables import TableRow, create_table_writer


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def create_row(**fields):
    defaults = dict.fromkeys(TableRow._fields) | {"log": "a", "method": "m", "metric": "recall@5"}
    defaults |= {"mean": 0.5, "split": "test", "exclude_seen": False, "seeds": 1, "users": 9}
    defaults |= {"held_out_users": 9, "training_fraction": 1.0, "data": "d", "runs": "r"}
    defaults |= {"protocol": "time", "targets": 40, "held_out_targets": 40}
    return TableRow(**defaults | fields)


def test_latex_table_has_methods_by_logs_and_metrics(tmp_path):
    means = {("a", "x"): (0.25, 0.1), ("a", "y"): (0.5, 0.10001), ("b", "y"): (0.125, 0.0)}
    create_table_writer(tmp_path / "table.tex")(
        [
            create_row(log=log, method=method, metric=metric, mean=mean, data=f"/{log}")
            for (log, method), values in means.items()
            for metric, mean in zip(("recall@5", "ndcg@5"), values, strict=True)
        ]
    )
    assert (tmp_path / "table.tex").read_text().splitlines()[1:] == [
        "% Protocol: test split, full ranking, seen items ranked. "
        "a (/a): split by time, 40 targets of 9 users; seed counts: x 1, y 1. "
        "b (/b): split by time, 40 targets of 9 users; seed counts: y 1.",
        r"\begin{tabular}{lrrrr}",
        r"\toprule",
        r" & \multicolumn{2}{c}{a} & \multicolumn{2}{c}{b} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        r"Method & R@5 & N@5 & R@5 & N@5 \\",
        r"\midrule",
        r"x & 0.2500 & \textbf{0.1000} & -- & -- \\",
        r"y & \textbf{0.5000} & \textbf{0.1000} & \textbf{0.1250} & \textbf{0.0000} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_latex_table_escapes_special_characters(tmp_path):
    text = "[a]*\\b{c}&%$#_~^<>|--\nd"
    create_table_writer(tmp_path / "table.tex")([create_row(log=text, method=text, data=text)])
    lines = (tmp_path / "table.tex").read_text().splitlines()
    escaped = (
        r"{[}a{]}{*}\textbackslash{}b\{c\}\&\%\$\#\_\textasciitilde{}\textasciicircum{}"
        r"\textless{}\textgreater{}\textbar{}-{}- d"
    )
    assert lines[2].startswith(r"\begin{tabular}")
    assert lines[4] == rf" & \multicolumn{{1}}{{c}}{{{escaped}}} \\"
    assert lines[-3].startswith(f"{escaped} & ")


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", " =a", "\ta", '=a,"b"\nc'])
def test_csv_table_escapes_formulas(tmp_path, text):
    fields = dict.fromkeys(("log", "method", "base", "data", "runs"), text)
    create_table_writer(tmp_path / "table.csv")([create_row(**fields, difference=-0.5)])
    (row,) = read_csv(tmp_path / "table.csv")
    assert {row[name] for name in fields} == {f"'{text}"}
    assert row["difference"] == "-0.5"


@pytest.mark.parametrize("name", ["table.csv", "new/table.TEX"])
def test_table_writer_replaces_earlier_table(tmp_path, name):
    for method in ("earlier", os.fsdecode(b"later\xff")):
        create_table_writer(tmp_path / name)([create_row(method=method)])
    text = (tmp_path / name).read_text()
    assert "later" in text and "earlier" not in text


def test_table_writer_replaces_csv_without_appended_columns(tmp_path):
    header = ",".join(f'"{name}"' for name in TableRow._fields[:20])
    (tmp_path / "ours.csv").write_text(f"{header}\n")
    (tmp_path / "edited.csv").write_text(f'{header},"notes"\n')
    create_table_writer(tmp_path / "ours.csv")([create_row()])
    assert read_csv(tmp_path / "ours.csv")[0]["protocol"] == "time"
    with pytest.raises(SodaError, match="is not a table"):
        create_table_writer(tmp_path / "edited.csv")


def test_table_writer_preserves_file_created_during_scoring(tmp_path):
    write_table = create_table_writer(tmp_path / "table.csv")
    (tmp_path / "table.csv").write_text("notes")
    with pytest.raises(SodaError, match="is not a table"):
        write_table([create_row()])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]
