import datetime
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest

from isotrope.corpus import DataError, Entity, Pair, ReadOptions, Relation, read

SHEET = "xl/worksheets/sheet1.xml"


def workbook(path, **sheets):
    """Whole numbers in the first column are shown with three digits."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in sheet["A"]:
            cell.number_format = "000"
    book.save(path)
    return path


def test_a_workbook_as_people_keep_it(tmp_path):
    path = workbook(
        tmp_path / "graph.xlsx",
        notes=[["Ask Ada before editing"]],
        things=[["Our things"], [], [" ID ", "Name", "Seen"], [7, "NA", "#N/A"], [], ["08", True]],
        links=[["source", "target"], [7, "08"]],
    )
    graph = read(path)
    assert graph.entities == [Entity("007", "NA"), Entity("08", "TRUE")]
    assert graph.relations == [Relation("007", "08", "")]


def test_a_sheet_with_no_header(tmp_path):
    path = workbook(tmp_path / "p.xlsx", pairs=[["a", "b"], ["c", 1.5]])
    options = ReadOptions({"anchor": "1", "positive": "2"})
    assert read(path, options).pairs == [Pair("a", "b"), Pair("c", "1.5")]


@pytest.mark.parametrize("cell", ["#REF!", datetime.date(2024, 3, 1)])
def test_a_cell_that_excel_has_changed_is_refused(tmp_path, cell):
    with pytest.raises(DataError, match="row 2: 'name' must be text"):
        read(workbook(tmp_path / "e.xlsx", things=[["id", "name"], [1, cell]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + b" " * 2**23, "over the limit of 100 times its size"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY b "c">]>' + xml, "DOCTYPE"),
        (lambda xml: xml.replace(b'<row r="2"', b'<row r="999999999999"'), "beyond the limit"),
        (lambda xml: xml[:-200], "cannot be read as xlsx"),
    ],
)
def test_bombs_and_damage_are_refused(tmp_path, change, message):
    clean = workbook(tmp_path / "clean.xlsx", things=[["id", "name"], [1, "a"]])
    with ZipFile(clean) as old, ZipFile(tmp_path / "e.xlsx", "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == SHEET else old.read(name))
    with pytest.raises(DataError, match=message):
        read(tmp_path / "e.xlsx")


def test_a_folder_prefers_the_csv_saved_from_a_workbook(tmp_path, save):
    workbook(tmp_path / "entities.xlsx", things=[["id", "name"], [1, "old"]])
    assert read(tmp_path).entities == [Entity("001", "old")]
    save("entities.csv", "id,name\n1,new\n")
    assert read(tmp_path).entities == [Entity("1", "new")]
