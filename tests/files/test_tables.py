from pathlib import Path

import pytest

from chunkify import SourceError
from chunkify.files.tables import read_table


def table(text, *wanted):
    Path("t.csv").write_text(text, newline="")
    return read_table("t.csv", wanted)


@pytest.mark.parametrize(
    "rows",
    [
        'b,2,"blurry\nc,3,x\nd,4,x\n',
        'b,"2,x\n',
        'b,2,"blurry\nc,3,x\nd,4,"dark\n',
        'b,2,"blurry\nc,3,x\nd,4,5"\ne,5,x\n',
        'b,2,"\nc,3,"\nd,4,x\n',
        'b,2,"blurry\nc,3,x,y\nd\ne,5,5"\n',
        'b,2,"blurry\n' + "c,3,x\n" * 30_000,
    ],
    ids=["one", "last row", "two", "closed by inches", "ditto marks", "ragged", "long file"],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_stray_quote_is_refused_with_its_line(rows, separator):
    with pytest.raises(SourceError, match="line 3: a quote"):
        table(f"case,n,note\na,1,x\n{rows}".replace(",", separator), "case")


def test_proper_quotes_and_harmless_ones_are_read():
    found = table('case;note\n"a";"two\nlines; and ""more""" \nb;"big" oak\nc;5" nail\n')
    assert found.text("note") == ['two\nlines; and "more"', "big oak", '5" nail']
    assert found.lines == [2, 4, 5]
    prose = "red, green, blue\nash, oak, elm"
    assert table(f'case,n,note\na,1,"{prose}"\n').text("note") == [prose]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1204 2E5", ["1204", "2E5"]),
        ("1E5 2E5", ["1E5", "2E5"]),
        ("50 1e3 1e5", [50, 1e3, 1e5]),
        ("2.00E+05 3 NA", [2e5, 3.0, None]),
        ("007 8", ["007", "8"]),
        ("1 -" + "9" * 5000, ["1", "-" + "9" * 5000]),
    ],
    ids=lambda cells: str(cells)[:12],
)
def test_identifiers_stay_text(cells, values):
    assert table("id\n" + cells.replace(" ", "\n")).values("id") == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_the_note_for_one_that_is_not_unicode(encoding):
    Path("t.csv").write_text("case,site\na,Malmö €\n", encoding)
    notes = []
    assert read_table("t.csv", ["case"], notes.append).text("site") == ["Malmö €"]
    assert ["windows-1252" in note for note in notes] == [True] * (encoding == "cp1252")


def test_wide_tables_are_read_up_to_a_stated_limit():
    def wide(count):
        header = ",".join(f"a long column name {n}" for n in range(count))
        return table(f"{header}\n{','.join(map(str, range(count)))}\n")

    assert wide(9000).values("A long column name 8999") == [8999]
    with pytest.raises(SourceError, match="100,001 columns, and the limit is 100,000"):
        wide(100_001)
    with pytest.raises(SourceError, match="line 2: a cell has more than 131,072"):
        table("a,b\n1," + "x" * 200_000)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("weight;days\n71,5;34\n80,5;1.200\n", [34, 1200]),
        ("weight;days\n71,5;3,125\n80,5;1,200\n", [3.125, 1.2]),
        ("weight;days\n71;1.200,5\n80;2.000\n", [1200.5, 2000]),
        ('weight,days\n71.5,34\n80.5,"1,200"\n', [34, 1200]),
        ("weight;days\n71;34\n80;1.200\n", [34, 1.2]),
        ("case;days\na;71,5\nb;80,25\n", [71.5, 80.25]),
        ("Results, final\ncase;days;n\na;1,5;2\nb;3;4\nc;5;6\n", [1.5, 3, 5]),
        ("```csv\ncase;days\na;1\xa0200,5\nb;\uff17\n```\n", [1200.5, 7]),
        ("case,days\na,1\nb,2\nTotal:,3\n", [1, 2]),
        ('note,days\n"moved\nrescan",1\nfine,2\n', [1, 2]),
    ],
)
def test_numbers_are_read_as_the_whole_table_writes_them(text, values):
    assert table(text).values("days") == values
