import re

from tests.reference_pages import DOCS, refreshed, sections


def test_generated_sections_are_all_there_and_current():
    pages = sorted(DOCS.glob("*.md"))
    assert [page.name for page in pages if page.read_text() != refreshed(page)] == [], (
        "run make docs"
    )
    manual = "".join(page.read_text() for page in pages)
    assert set(re.findall("<!-- generated: (.+?) -->", manual)) == set(sections())


def test_links_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
