"""Keep the output of each executed page in its Markdown, so that it also reads well outside the site.

A `text` block or a figure straight after a code cell is that cell's kept output. The site shows the fresh output in its
place. `make outputs` builds the site and runs this file, which writes the fresh outputs into the pages,
and the first page's verdict into the README.
"""

import base64
import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[1]
_CELL = re.compile(
    r"(?P<cell>```\{code-cell\}.*?\n```\n)(?P<text>\n```text\n.*?^```\n)?(?P<figure>\n!\[[^\n]*\]\((?P<path>\S+)\)\n)?",
    re.DOTALL | re.MULTILINE,
)
_TEXT = re.compile(r"```text\n.*?```", re.DOTALL)


def drop(app, name, source):
    """Take the kept outputs out of a page that is about to be executed."""
    source[0] = _CELL.sub(r"\g<cell>", source[0])


def keep(page, notebook):
    """Write an executed notebook's printed text and figures into its page."""
    cells = (cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == "code")

    def renewed(match):
        outputs = next(cells)["outputs"]
        printed = "".join("".join(output["text"]) for output in outputs if output.get("name") == "stdout")
        if match["path"]:
            (figure,) = (output["data"]["image/png"] for output in outputs if "image/png" in output.get("data", ()))
            (page.parent / match["path"]).write_bytes(base64.b64decode(figure))
        text = "\n".join(line.rstrip() for line in printed.splitlines())
        return match["cell"] + (f"\n```text\n{text}\n```\n" if match["text"] else "") + (match["figure"] or "")

    page.write_text(_CELL.sub(renewed, page.read_text(encoding="utf-8")), encoding="utf-8")


def setup(app):
    """Register the hook."""
    app.connect("source-read", drop)
    return {"parallel_read_safe": True}


if __name__ == "__main__":
    executed = DOCS / "_build" / "jupyter_execute"
    for notebook in executed.rglob("*.ipynb"):
        keep(DOCS / notebook.relative_to(executed).with_suffix(".md"), notebook)
    verdict = _TEXT.findall((DOCS / "questions" / "sound.md").read_text(encoding="utf-8"))[0]
    readme = DOCS.parent / "README.md"
    readme.write_text(_TEXT.sub(lambda _: verdict, readme.read_text(encoding="utf-8"), count=1), encoding="utf-8")
