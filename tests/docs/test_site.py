"""The built site: its links, and its pages in a browser that can reach nothing else."""

import json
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
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
SOURCES = [
    path.relative_to(ROOT / "nbs")
    for pattern in ("*.ipynb", "*.qmd")
    for path in (ROOT / "nbs").rglob(pattern)
    if ".ipynb_checkpoints" not in path.parts
]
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


@pytest.fixture
def origin(built):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=built[0].parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/project/"
        server.shutdown()


def test_plots_and_formulas_are_drawn_with_no_network(origin, chromium):
    plots, faults = {source: count for source in SOURCES if (count := stored_plots(source))}, []
    assert Path("results.ipynb") in plots

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(origin), refuse)
        page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
        for source, count in plots.items():
            page.goto(origin + nbpath2html(source).as_posix())
            page.wait_for_function(f"document.querySelectorAll('.plot:has(.trace path)').length == {count}")
        page.goto(origin + "losses.html")
        assert page.locator("math").first.bounding_box()["width"] > 0
    assert faults == []
