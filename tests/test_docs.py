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


def test_the_architecture_page_names_files_and_functions_that_exist():
    page, package = (DOCS / "architecture.md").read_text(), DOCS.parent / "rbln_cli"
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", page):
        assert (package / path).exists() or (DOCS.parent / path).exists(), path
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| `(.+?)` \|", page, re.MULTILINE)
    assert steps
    for path, function in steps:
        for name in function.split("."):
            assert re.search(rf"(def|class) {name}\b", (package / path).read_text()), function
