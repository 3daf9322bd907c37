"""The built site: its links, and its pages in a browser that can reach nothing else."""

import json
import re
import subprocess
import sys
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from nbdev.config import nbpath2html
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
SOURCES = [
    path.relative_to(ROOT / "nbs")
    for pattern in ("*.ipynb", "*.qmd")
    for path in (ROOT / "nbs").rglob(pattern)
    if ".ipynb_checkpoints" not in path.parts
]
MANUAL = [
    source
    for source in SOURCES
    if source.parts[0] in ("index.ipynb", "tutorials", "howto", "reference", "results.ipynb")
]
SOME_SOURCE_PAGES = [Path("losses.ipynb"), *sorted(set(SOURCES) - set(MANUAL))[::30]]
PHONE = {"width": 390, "height": 844}
LAPTOP = {"width": 1280, "height": 800}
LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text(encoding="utf-8")
# Each hit's link carries the query that found it.
ANSWERED = "(query) => document.querySelector('.search-result-doc a')?.search == `?q=${encodeURIComponent(query)}`"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads = set(), set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.ids.add(found.get("id"))
        if address := found.get("href") or found.get("src"):
            (self.links if tag == "a" else self.loads).add(address)


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_): ...


@pytest.fixture(scope="module")
def built(quarto, tmp_path_factory):
    site = tmp_path_factory.mktemp("published") / "project"  # GitHub Pages serves a site from a subfolder
    command = [sys.executable, "tests/tools/build_site.py", site]
    return site, subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def pages(built):
    return {source: Page(built[0] / nbpath2html(source)) for source in SOURCES}


def test_the_site_builds_with_no_warning(built):
    _, done = built
    assert (done.returncode, done.stderr) == (0, "")


def test_no_link_is_dead(built, pages):
    site, dead = built[0], []
    ids = {site / nbpath2html(source): page.ids for source, page in pages.items()}
    for source, page in pages.items():
        here = site / nbpath2html(source)
        for address in map(urlsplit, page.links | page.loads):
            target = (here.parent / unquote(address.path)).resolve() if address.path else here
            served = target.is_relative_to(site) and target.exists() and target.suffix not in (".ipynb", ".qmd")
            anchored = not address.fragment or unquote(address.fragment) in ids.get(target, ())
            if not address.scheme and not (served and anchored):
                dead.append(f"{source}: {address.geturl()}")
    assert dead == []


def test_no_page_loads_anything_from_elsewhere(pages):
    assert {address for page in pages.values() for address in page.loads if urlsplit(address).netloc} == set()


def test_every_page_is_within_two_clicks_of_the_first(built, pages):
    by_file = {built[0] / nbpath2html(source): page for source, page in pages.items()}
    reached = {built[0] / "index.html"}
    for _ in range(2):
        addresses = [(file, urlsplit(address).path) for file in reached for address in by_file[file].links]
        reached |= {(file.parent / unquote(path)).resolve() for file, path in addresses} & by_file.keys()
    assert by_file.keys() - reached == set()


def stored_plots(source):
    cells = json.loads((ROOT / "nbs" / source).read_bytes())["cells"] if source.suffix == ".ipynb" else []
    outputs = [output for cell in cells if "#| hide\n" not in cell["source"] for output in cell.get("outputs", [])]
    return sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)


@pytest.fixture(scope="module")
def origin(built):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=built[0].parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/project/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def tab(browser, origin):
    """A tab at a laptop's size. An error in a script, or a request to another host, fails the test."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with browser.new_page(viewport=LAPTOP) as page:
        page.set_default_timeout(120_000)
        page.route(re.compile(f"^(?!{re.escape(origin)})"), refuse)
        page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
        yield page
    assert faults == []


def visit(tab, origin, source):
    """Open the page of `source`, and wait until its plots are drawn."""
    tab.goto(origin + nbpath2html(source).as_posix())
    tab.wait_for_function(f"document.querySelectorAll('.plot:has(.trace path)').length == {stored_plots(source)}")


def test_plots_and_formulas_are_drawn_with_no_network(tab, origin):
    assert stored_plots(Path("results.ipynb")) > 0
    visit(tab, origin, Path("results.ipynb"))
    tab.goto(origin + "losses.html")
    assert tab.locator("math").first.bounding_box()["width"] > 0


def test_pages_can_be_read_on_a_phone(tab, origin):
    tab.set_viewport_size(PHONE)
    faults = {}
    for source in sorted({*MANUAL, *SOME_SOURCE_PAGES, *filter(stored_plots, SOURCES)}):
        visit(tab, origin, source)
        if found := tab.evaluate(LAYOUT_FAULTS):
            faults[source.as_posix()] = found
    assert faults == {}


def test_plots_and_tables_follow_the_width_of_the_window(tab, origin):
    visit(tab, origin, Path("results.ipynb"))
    charts = "[...document.querySelectorAll('#plot-1 .nsewdrag')]"
    rows_of_charts = f"new Set({charts}.map((chart) => chart.getAttribute('y'))).size"
    table = tab.locator("table.dataframe").first
    expect(table.locator("thead")).to_be_visible()
    assert tab.evaluate(rows_of_charts) == 1
    as_it_was = table.inner_text()

    tab.set_viewport_size(PHONE)
    tab.wait_for_function(f"{rows_of_charts} == 2", timeout=30_000)
    expect(table.locator("thead")).to_be_hidden()
    expect(tab.locator("p", has_text="one standard deviation over runs").first).to_be_visible()
    cells = table.locator("tbody tr").nth(1).locator("th, td")  # a row that shares its first cell with the one above
    labels = cells.evaluate_all("(cells) => cells.map((cell) => getComputedStyle(cell, '::before').content)")
    assert list(map(json.loads, labels[:3])) == ["online DPO less", "metric", "difference"]
    assert cells.all_inner_texts()[:2] == ["offline DPO", "second_judge_gain"]

    tab.set_viewport_size(LAPTOP)
    tab.wait_for_function(f"{rows_of_charts} == 1", timeout=30_000)
    assert table.inner_text() == as_it_was


def search(tab, origin, query):
    """Type in the open search box, and return the pages that it lists, in their order."""
    tab.locator(".aa-Input").fill(query)
    tab.wait_for_function(ANSWERED, arg=query, timeout=30_000)
    addresses = tab.locator(".search-result-doc a").evaluate_all("(links) => links.map((link) => link.href)")
    return [address.removeprefix(origin).partition(".html")[0] for address in addresses]


@pytest.fixture
def searching(tab, origin):
    tab.goto(origin + "reference/limits.html")
    tab.locator("#quarto-search button").click()
    return partial(search, tab, origin)


def test_search_puts_the_page_that_answers_first(searching):
    wanted = {
        "resume": "howto/resume",
        "how do I resume training": "howto/resume",
        "beta": "howto/beta",
        "csv": "howto/csv",
        "my own CSV": "howto/csv",
        "out of memory": "howto/out_of_memory",
        "OOM": "howto/out_of_memory",
        "lora": "howto/lora",
        "publishing": "howto/export",
        "checkpoints": "reference/checkpoints",
        "vllm": "reference/vllm",
        "torchrun": "reference/scaling",  # which is in a table above the page's first heading
    }
    assert {query: searching(query)[0] for query in wanted} == wanted


def test_search_lists_source_pages_after_the_manual(searching):
    manual = {nbpath2html(source).with_suffix("").as_posix() for source in MANUAL}
    for query in ("csv", "knockout"):
        in_manual = [page in manual for page in searching(query)]
        assert set(in_manual) == {True, False}
        assert in_manual == sorted(in_manual, reverse=True)


def test_a_hit_opens_its_page_on_a_phone(tab, origin, searching):
    tab.set_viewport_size(PHONE)
    searching("qlora (4-bit")
    tab.locator(".search-result-doc a").first.click()
    expect(tab.locator("h2", has_text="QLoRA")).to_be_in_viewport(timeout=30_000)
