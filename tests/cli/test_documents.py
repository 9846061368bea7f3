"""PDFs, folders of images, and CSV. reportlab and pypdf write the PDFs."""

import csv
import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pypdf
import pytest
from pypdf.annotations import FreeText
from reportlab.pdfgen.canvas import Canvas

import rbln_cli
from rbln_cli import RequestError
from rbln_cli.cli.common.repl import Repl
from rbln_cli.prompt import pdf
from rbln_cli.prompt.attachments import read_file
from rbln_cli.prompt.images.loading import load_pages
from rbln_cli.prompt.pages import Pages, parse_ranges
from rbln_cli.tasks.batch.folder import folder_lines
from rbln_cli.tasks.batch.table import Table
from rbln_cli.tasks.chat import TASK
from tests import tiny

SHORT = ("--max-new-tokens", 3, "--temperature", 0)


def write_pdf(name, *texts, **options):
    """Page n has its text, and a black square that lies n inches from its left edge."""
    canvas = Canvas(name, pagesize=(360, 144), **options)
    for number, text in enumerate(texts, 1):
        canvas.drawString(10, 120, text)
        canvas.rect(72 * number, 0, 36, 36, fill=1)
        canvas.showPage()
    canvas.save()
    return name


def square_of(page):
    return round(np.flatnonzero(np.asarray(page.image)[-10, :, 0] == 0)[0] / pdf.DPI)


def test_a_pdf_s_text_and_pages_come_in_the_order_asked(here):
    write_pdf("a.pdf", "Café one", "Two", "", "Four")
    assert read_file("a.pdf")[1:] == (
        "Café one\n\nTwo\n\nFour",
        "a.pdf has no text on page 3; if that is a scan, --image shows it to the model",
    )
    assert read_file("a.pdf", parse_ranges("4, 1-2,2")).text == "Four\n\nCafé one\n\nTwo"
    pages = load_pages(Pages("a.pdf", parse_ranges("3-,1")))
    assert [(page.name, square_of(page)) for page in pages] == [
        (f"a.pdf (page {number})", number) for number in (3, 4, 1)
    ]
    assert pages[0].image.size == (750, 300)


def test_a_pdf_as_people_save_it_reads_the_same(here):
    clean = Path(write_pdf("a.pdf", "One")).read_bytes()
    Path("no suffix").write_bytes(b"\xef\xbb\xbf\r\n" + clean + b"\n\n")
    writer = pypdf.PdfWriter(clone_from="a.pdf")
    writer.encrypt("", "owner", algorithm="RC4-128")  # which only forbids editing
    writer.write("guarded.pdf")
    for name in ("no suffix", "guarded.pdf"):
        assert read_file(name).text == "One"
        assert load_pages(name)[0].image == load_pages(clean)[0].image
    canvas = Canvas("form.pdf")
    canvas.drawString(10, 55, "Name:")
    canvas.acroForm.textfield(name="f1", value="Ann Lee", x=50, y=50, height=18)
    canvas.acroForm.textfield(name="debts", x=50, y=100)
    canvas.acroForm.checkbox(name="married", checked=True, x=50, y=200)
    for x, plan in ((50, "Basic"), (90, "Gold")):
        canvas.acroForm.radio(name="plan", value=plan, selected=plan == "Gold", x=x, y=300)
    canvas.showPage()
    canvas.save()
    writer = pypdf.PdfWriter(clone_from="form.pdf")
    writer.add_annotation(0, FreeText(text="Typed in", rect=(50, 400, 150, 420)))
    writer.write("form.pdf")
    assert read_file("form.pdf").text.splitlines() == [
        *("Name:", 'Field f1, beside "Name:": Ann Lee', "Field debts: (empty)"),
        *("Field married: Yes", "Field plan: Gold", "Note: Typed in"),
    ]
    huge = Canvas("poster.pdf", pagesize=(14400, 7200))
    huge.showPage()
    huge.save()
    assert load_pages("poster.pdf")[0].image.size == (4096, 2048)


def test_a_pdf_that_cannot_be_read_says_why(here):
    write_pdf("locked.pdf", "One", encrypt="secret")
    Path("cut.pdf").write_bytes(Path(write_pdf("a.pdf", "One", "Two")).read_bytes()[:300])
    tiny.image().save("scan.pdf")
    for read in (read_file, load_pages):
        for name, words in (("locked.pdf", "is encrypted"), ("cut.pdf", "damaged, cut short")):
            with pytest.raises(RequestError, match=words):
                read(name)
    with pytest.raises(RequestError, match=r"holds no text.*--image"):
        read_file("scan.pdf")
    with pytest.raises(RequestError, match="has no page 3; its last is 2"):
        read_file("a.pdf", parse_ranges("2-3"))
    with pytest.raises(RequestError, match="128 pages at once; choose some --pages"):
        load_pages(write_pdf("long.pdf", *[""] * 129))
    for wrong in ("0", "3-1", "a", "", "1,,2"):
        with pytest.raises(RequestError, match="pages are counted from 1"):
            parse_ranges(wrong)


def test_flags_lines_python_and_the_chat_take_a_pdf_alike(artifact, rbln, here):
    path = artifact("gemma3", max_seq_len=512)
    model, content = rbln_cli.load(path), Path(write_pdf("a.pdf", "One", "Two")).read_bytes()
    settings = {"max_new_tokens": 3, "temperature": 0}
    expected = [
        model.generate("Two\n\nWhy?", **settings).token_ids,
        model.generate("Why?", images=[load_pages("a.pdf")[1].image], **settings).token_ids,
    ]
    flags = ("-p", "Why?", "--pages", 2, *SHORT)
    for flag, field, ids in zip(("--file", "--image"), ("files", "images"), expected, strict=True):
        done = rbln("run", path, flag, "-", *flags, "--json", input=content)
        assert json.loads(done.stdout)["token_ids"] == ids
        assert model.generate("Why?", **{field: "a.pdf"}, pages=[2], **settings).token_ids == ids
        session = Repl(model.chat(**settings), [])
        session.handle(f"/{flag[2:]} a.pdf --pages 2")
        session.handle("Why?")
        assert session.last.token_ids == ids
    parts = [{"type": "image", "path": "a.pdf"}, {"type": "text", "text": "Why?"}]
    messages = [{"role": "user", "content": parts}]
    assert model.generate(messages=messages, pages="2", **settings).token_ids == expected[1]
    lines = b'{"files": ["a.pdf"]}\n{"images": ["a.pdf"]}\n{"prompt_token_ids": [5]}\n'
    done = rbln("run", path, "--input", "-", *flags, input=lines)
    assert [json.loads(line)["token_ids"] for line in done.stdout.splitlines()][:2] == expected


def test_retrieve_ranks_a_pdf_s_pages(load, here):
    model = load("colpali")
    found = model.run(text="total", images=write_pdf("a.pdf", "One", "Two", "Three"), pages="2-")
    assert found["pages"] == ["a.pdf (page 2)", "a.pdf (page 3)"]
    images = [page.image for page in load_pages("a.pdf")[1:]]
    assert np.array_equal(found["scores"], model.retrieve("total", images))
    assert len(model.run(text="total", images=".")["pages"]) == 3
    images[0].save("a-2.png")
    assert model.run(text="total", images=".")["pages"] == ["a-2.png"]


def test_a_folder_becomes_a_table_that_can_be_resumed(artifact, rbln, here):
    (folder := here / "photos").mkdir()
    for number, name in enumerate(["=2+2.png", "b10.JPG", "b9.png"]):
        tiny.image(number).save(folder / name)
    write_pdf(str(folder / "c.pdf"), "One", "Two")
    for name in ("bad.png", "notes.txt", "._b9.png"):
        (folder / name).write_text("no image")
    path = artifact("gemma3", max_seq_len=512)
    command = ("run", path, "--input", folder, "-p", "Caption this", "--csv", *SHORT, "-o", "a.csv")
    assert "notes.txt" in rbln(*command, status=1).stderr
    whole = Path("a.csv").read_bytes()
    rows = list(csv.DictReader(io.StringIO(whole.decode(), newline="")))
    names = ["'=2+2.png", "b9.png", "b10.JPG", "bad.png", "c.pdf (page 1)", "c.pdf (page 2)"]
    assert [row["id"] for row in rows] == names
    assert [bool(row["error"]) for row in rows] == [name == "bad.png" for name in names]
    expected = rbln_cli.load(path).generate(
        "Caption this", images=[folder / "b9.png"], max_new_tokens=3, temperature=0
    )
    assert rows[1]["text"].removeprefix("'") == expected.text.removeprefix("'")
    Path("a.csv").write_bytes(whole[:-9])
    assert "after 5 lines" in rbln(*command, "--resume", status=1).stderr
    assert Path("a.csv").read_bytes() == whole
    assert "overwritten" in rbln(*command[:-1], folder / "b9.png", status=2).stderr
    assert "overwritten" in rbln(*command[:-1], folder / "notes.txt", status=2).stderr
    one = rbln(*command[:3], folder / "c.pdf", *command[4:-2]).stdout
    assert list(csv.DictReader(io.StringIO(one, newline=""))) == rows[-2:]


def test_a_text_model_reads_a_folder_s_documents(artifact, rbln, here):
    (here / "in").mkdir()
    write_pdf("in/a.pdf", "One")
    (here / "in/b.txt").write_text("One\n")
    done = rbln("run", artifact("llama"), "--input", "in", "-p", "Why?", *SHORT)
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["id"], second["id"]) == ("a.pdf", "b.txt")
    assert first["token_ids"] == second["token_ids"]


def test_a_folder_with_a_pdf_is_refused_at_once_without_the_extra(here, monkeypatch, notes):
    write_pdf("a.pdf", "One")
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(RequestError, match=r"a\.pdf.*pip install 'pypdfium2>=5'$"):
        folder_lines(here, True, None, None, notes)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", " =1", "\n=1", "\tx", "\uff1d1"])
def test_a_cell_that_a_spreadsheet_would_run_stays_text(text):
    cells = Table(replace(TASK, columns=("text", "score"))).cells(
        {"id": 1, "text": text, "score": -1.5}
    )
    assert cells == ["1", f"'{text}", "-1.5", ""]


def test_a_pdf_s_pages_count_towards_a_request_s_pixels(here):
    write_pdf("a.pdf", "One", "Two")
    pixels = sum(page.image.width * page.image.height for page in load_pages("a.pdf"))
    assert len(load_pages("a.pdf", pixels)) == 2
    with pytest.raises(RequestError, match="pixels"):
        load_pages("a.pdf", pixels - 1)
