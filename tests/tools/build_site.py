"""Build the site from the stored outputs: `build_site.py [FOLDER]`. No cell runs, and a warning is a failure.

nbdev's processors prepare each notebook, and Quarto renders them. `nbdev-docs` does the same, but it drops Quarto's
warnings and the plots, and its pages fetch scripts from a CDN.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from fastcore.nbio import read_nb, write_nb
from nbdev.config import get_config
from nbdev.process import Processor
from nbdev.processors import FilterDefaults

PLOT = "application/vnd.plotly.v1+json"
PLOT_SCRIPTS = '<script src="/plotly.min.js"></script><script src="/scripts/plots.js"></script>'
WIDGET = "application/vnd.jupyter.widget-view+json"


def show_exports(cell):
    """The exported code is what a source notebook teaches, so it stays on the page. Only its imports are folded."""
    if "default_exp" in cell.directives_:
        del cell["source"]
    elif "export" in cell.directives_:
        imports = re.match(r"(#\|.*\n)*(from|import) ", cell.source)
        folded = "#| code-fold: true\n#| code-summary: Imports\n" if imports else ""
        cell.source = f"#| classes: exported\n{folded}{cell.source}"


class PlainOutputs(Processor):
    """Plots and HTML as raw blocks. Quarto ignores the first, and adds require.js from a CDN for the second."""

    def begin(self):
        self.plots = 0

    def plot(self, figure):
        self.plots += 1
        scripts = PLOT_SCRIPTS if self.plots == 1 else ""
        drawing = {"data": figure["data"], "layout": figure["layout"]}
        arguments = json.dumps(drawing).replace("<", "\\u003c")
        name = f"plot-{self.plots}"
        return f'{scripts}<div class="plot" id="{name}"></div><script>drawPlot("{name}", {arguments})</script>'

    def cell(self, cell):
        if "outputs" not in cell:
            return
        cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", ())]  # needs a kernel
        for output in cell.outputs:
            data = output.get("data", {})
            if html := self.plot(data[PLOT]) if PLOT in data else "".join(data.get("text/html", "")):
                fence = "`" * (3 + max(map(len, re.findall("`+", html)), default=0))
                output["data"] = {"text/markdown": f"{fence}{{=html}}\n{html}\n{fence}\n"}


class Page(FilterDefaults):
    def xtra_procs(self):
        return [show_exports, PlainOutputs]


def opening_text(page):
    """The text between a page's title and its first heading. Entities stay, since the search box shows it as HTML."""
    opening = re.search(r"<main.*?</h1>(.*?)(<section|</main>)", page, re.DOTALL)[1]
    visible = re.sub(r"<(script|style)\b.*?</\1>", "", opening, flags=re.DOTALL)
    spaced = re.sub(r"</t[dh]>", " ", visible)
    return " ".join(re.sub(r"<[^>]*>", "", spaced).split())


def index_openings(site):
    """Of a page's opening, Quarto indexes only the paragraphs. Add its summary, code, lists and tables."""
    index = site / "search.json"
    entries = json.loads(index.read_bytes())
    for entry in entries:
        if "#" not in entry["href"]:
            entry["text"] = opening_text((site / entry["href"]).read_text(encoding="utf-8"))
    index.write_text(json.dumps(entries), encoding="utf-8")


def build(sources, site):
    with tempfile.TemporaryDirectory() as folder:
        project = Path(shutil.copytree(sources, Path(folder, "nbs"), ignore=shutil.ignore_patterns(".*", "runs")))
        for path in project.rglob("*.ipynb"):
            notebook = read_nb(path)
            Page()(notebook)
            write_nb(notebook, path)
        (project / "plotly.min.js").write_bytes((files("plotly") / "package_data" / "plotly.min.js").read_bytes())
        done = subprocess.run(["quarto", "render"], cwd=project, capture_output=True, text=True)
        log = re.sub(r"\x1b\[\d+m", "", done.stdout + done.stderr)
        if done.returncode:
            sys.exit(log)
        index_openings(project / "_docs")
        shutil.copytree(project / "_docs", site, dirs_exist_ok=True)
    if warnings := re.findall(r"^.*\bWARN.*$", log, re.MULTILINE):
        sys.exit("\n".join(dict.fromkeys(warnings)))
    print(f"The site is in {site}.")


if __name__ == "__main__":
    config = get_config()
    if len(sys.argv) < 2:
        shutil.rmtree(config.doc_path, ignore_errors=True)
    build(config.nbs_path, Path(sys.argv[1]) if len(sys.argv) > 1 else config.doc_path)
