import html
import json
import os
import re
import shutil
import subprocess

import pytest

import vae_eval as ve

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
WIDTHS = (1280, 360)
FLAGS = [
    *"--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split(),
    *"--disable-component-update --disable-sync --allow-file-access-from-files".split(),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
# The report has no scripts, so a page around it does the measuring, with a frame for each width.
MEASURE = """
onload = () => document.querySelector("pre").textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(
  ({contentDocument: page, contentWindow: view}) => {
    const nextStepEnds = page.querySelector("#next-step").getBoundingClientRect().bottom;
    page.querySelectorAll("details").forEach(details => details.open = true);
    return {
      nextStepEnds,
      summaryEnds: page.querySelector("#summary").getBoundingClientRect().bottom,
      heading: page.querySelector("h1").innerText,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      images: [...page.images].map(image => [image.naturalWidth, image.width]),
      cells: [...page.querySelectorAll("td")].map(cell => cell.innerText),
      requests: view.performance.getEntriesByType("resource").map(entry => entry.name),
      styled: view.getComputedStyle(page.querySelector("header")).backgroundColor,
    };
  }
));
"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")


@pytest.fixture(scope="module")
def seen(page, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    frames = "".join(f'<iframe src="{page.as_uri()}" width="{width}" height="640"></iframe>' for width in WIDTHS)
    (folder / "around.html").write_text(f"<!doctype html><pre></pre>{frames}<script>{MEASURE}</script>")
    command = [
        CHROMIUM,
        *FLAGS,
        f"--user-data-dir={folder / 'profile'}",
        "--dump-dom",
        (folder / "around.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    return dict(zip(WIDTHS, json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.S)[1])), strict=True))


@pytest.mark.parametrize("width", WIDTHS)
def test_the_verdict_is_on_the_first_screen_and_the_page_fits(seen, judged, width):
    view = seen[width]
    assert view["heading"] == f"Verdict: {ve.get.result(judged).status.upper()}"
    assert view["nextStepEnds"] < (640 if width > 600 else 2 * 640)  # a phone stacks the table of uses
    assert view["summaryEnds"] < 320
    assert view["overflow"] == 0
    assert view["styled"] != "rgba(0, 0, 0, 0)"


@pytest.mark.parametrize("width", WIDTHS)
def test_plots_and_labels_show_without_any_request(seen, labels, width):
    view = seen[width]
    assert len(view["images"]) == 10 and all(shown > 0.4 * natural > 0 for natural, shown in view["images"])
    assert set(labels) <= set(view["cells"])
    assert view["requests"] == []
