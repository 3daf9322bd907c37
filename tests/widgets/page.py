"""Working a dashboard in a browser."""

from playwright.sync_api import expect

expect.set_options(timeout=60_000)

POINTS = "plot => plot.data?.findLast(trace => trace.hovertemplate)?.x.length ?? 0"


def press(board, name):
    board.get_by_role("button", name=name, exact=True).click()


def enter(board, label, text):
    board.get_by_label(label, exact=True).fill(text)
    board.get_by_label(label, exact=True).press("Enter")


def wait_for_points(page, plot, least):
    page.wait_for_function(f"plot => ({POINTS})(plot) >= {least}", arg=plot.element_handle())
    return plot.evaluate(POINTS)


def hover_text(page, plot, selector):
    plot.scroll_into_view_if_needed()
    box = plot.locator(selector).last.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 - 2, box["y"] + box["height"] / 2)
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return plot.locator(".hoverlayer")
