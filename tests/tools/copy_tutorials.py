"""Write what `odpo-kit tutorials` copies: the notebooks without outputs, and the pages and pictures they lead to.

The site has no public address, so its pages go along as Markdown, which JupyterLab renders.
"""

import json
import os
import re
import shutil
from pathlib import Path

NBS = Path("nbs").resolve()
TARGET = Path("odpo_kit/_tutorials").resolve()

LINK = re.compile(r"\[(?P<words>[^\[\]]*)\]\((?!\))(?P<file>[\w./-]+\.(?:qmd|ipynb))?(?:#(?P<anchor>[\w.-]+))?\)")
IMAGE_SOURCE = re.compile(r'(?<=<img src=")[\w./-]+')
QUARTO_IMAGE = re.compile(r'!\[(?P<caption>[^\]]*)\]\((?P<file>[^()]+)\)(?:\{fig-alt="(?P<alt>[^"]*)"\})?')
FRONT_MATTER = re.compile(r'\A---\n.*?^title: "?(.+?)"?$.*?^---$', re.DOTALL | re.MULTILINE)


def place_of(source):
    """Where the copy of a file goes. None for the notebooks of the source, which stay in the repository."""
    if source.parent == NBS / "tutorials":
        return TARGET / source.name
    if source.suffix == ".qmd":
        return TARGET / source.relative_to(NBS).with_suffix(".md")
    if source.suffix == ".png":
        return TARGET / source.relative_to(NBS)
    return None


def lab_anchor(page, anchor):
    """Quarto calls a heading `does-it-train`, and JupyterLab `Does-it-train?`."""
    for heading in re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE):
        name = heading.replace("`", "").replace(" ", "-")
        if re.sub(r"[^\w.-]", "", name).lower() == anchor:
            return f"#{name}"
    return ""  # the link still opens the page; a dead anchor is for the site's tests to report


def relinked(text, source, wanted):
    """`text` with its addresses leading to the copies. The files that they name are appended to `wanted`."""

    def address(file):
        wanted.append(file)
        return Path(os.path.relpath(place_of(file), place_of(source).parent)).as_posix()

    def link(match):
        file = (source.parent / match["file"]).resolve() if match["file"] else source
        if place_of(file) is None:
            return f"{match['words']} (`nbs/{file.relative_to(NBS).as_posix()}` in the repository)"
        anchor = lab_anchor(file, match["anchor"]) if match["anchor"] else ""
        return f"[{match['words']}]({address(file) if match['file'] else ''}{anchor})"

    text = LINK.sub(link, text)
    return IMAGE_SOURCE.sub(lambda match: address((source.parent / match[0]).resolve()), text)


def notebook_copy(source, wanted):
    notebook = json.loads(source.read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell["outputs"] = []
        else:
            cell["source"] = relinked("".join(cell["source"]), source, wanted).splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def figure(match):
    """A picture, captioned as those in the tutorials are."""
    words = match["caption"] or match["alt"] or ""
    return (
        f"<figure>\n<figcaption><b>Picture, not live:</b> {words}</figcaption>\n"
        f'<img src="{match["file"]}" alt="" width="640" style="border: 1px solid gray">\n</figure>'
    )


def page_copy(source, wanted):
    text = source.read_text(encoding="utf-8")
    text = FRONT_MATTER.sub(r"# \1", text)
    text = re.sub(r"^:::.*\n", "", text, flags=re.MULTILINE)  # the edges of Quarto's boxes
    text = QUARTO_IMAGE.sub(figure, text)
    return relinked(text, source, wanted)


def main():
    shutil.rmtree(TARGET, ignore_errors=True)
    wanted = sorted((NBS / "tutorials").glob("*.ipynb"))
    while wanted:
        source = wanted.pop()
        copy = place_of(source)
        if copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".ipynb":
            copy.write_text(notebook_copy(source, wanted), encoding="utf-8")
        elif source.suffix == ".qmd":
            copy.write_text(page_copy(source, wanted), encoding="utf-8")
        else:
            shutil.copyfile(source, copy)


if __name__ == "__main__":
    main()
