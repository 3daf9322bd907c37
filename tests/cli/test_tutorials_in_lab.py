"""The tutorials' pictures and links in JupyterLab. No cell runs."""

import shutil

import pytest
from playwright.sync_api import expect

from odpo_kit.cli import _main
from tests.widgets.lab import ROOT, browser, notebook

pytestmark = pytest.mark.browser

PATIENCE = 60_000
IS_IN_FRONT = "path => jupyterapp.shell.currentWidget.context.path === path"


@pytest.fixture(scope="module")
def page(chromium, tmp_path_factory):
    """A JupyterLab that holds the command's copies in `mine`, and the sources in `nbs`."""
    folder = tmp_path_factory.mktemp("lab")
    with browser(chromium) as launched, notebook(launched, folder, height=800) as lab:
        _main(["tutorials", str(folder / "work" / "mine")])
        for name in ("tutorials", "reference", "images"):
            shutil.copytree(ROOT / "nbs" / name, folder / "work" / "nbs" / name)
        yield lab.page


def in_front(page, path):
    page.wait_for_function(IS_IN_FRONT, arg=path)
    name = page.evaluate("jupyterapp.shell.currentWidget.id")
    return page.locator(f"[id='{name}']")


def opened(page, path):
    page.evaluate("path => { jupyterapp.commands.execute('docmanager:open', {path}) }", path)
    return in_front(page, path)


def follow(page, document, words, path):
    document.get_by_role("link", name=words, exact=True).first.click()
    return in_front(page, path)


def check_picture(page, figure):
    figure.scroll_into_view_if_needed()
    expect(figure.locator("figcaption")).to_be_visible()
    expect(figure.locator("figcaption")).to_contain_text("Picture, not live")
    page.wait_for_function("image => image.naturalWidth > 0", arg=figure.locator("img").element_handle())


@pytest.mark.parametrize("folder", ["mine", "nbs/tutorials"])
def test_pictures_load_under_their_captions(page, folder):
    figures = opened(page, f"{folder}/02_steering.ipynb").locator("figure")
    expect(figures).to_have_count(2, timeout=PATIENCE)
    for figure in figures.all():
        check_picture(page, figure)


def test_links_in_the_copies_lead_to_rendered_pages_and_on_from_there(page):
    tutorial = opened(page, "mine/10_a_study.ipynb")
    rewards = follow(page, tutorial, "a reward", "mine/reference/rewards.md")
    expect(rewards.get_by_role("heading", name="Training one")).to_be_in_viewport(timeout=PATIENCE)
    expect(rewards.get_by_role("heading", level=1)).not_to_be_in_viewport()

    tutorial = opened(page, "mine/02_steering.ipynb")
    dashboard = follow(page, tutorial, "dashboard page", "mine/reference/dashboard.md")
    check_picture(page, dashboard.locator("figure").first)
    debugging = follow(page, dashboard, "Asking why", "mine/reference/debugging.md")
    debugging.locator("a[href*='09_why.ipynb']").first.click()
    in_front(page, "mine/09_why.ipynb")


def test_links_in_a_clone_open_the_pages_sources(page):
    tutorial = opened(page, "nbs/tutorials/02_steering.ipynb")
    follow(page, tutorial, "dashboard page", "nbs/reference/dashboard.qmd")
