"""Lists the crate's public API from rustdoc's pages. `--check` compares it with docs/api.txt.

A line that leaves the listing, or changes, is a break. A new line is a new promise.
"""

import difflib
import html
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PROJECT = Path(__file__).parent.parent
PAGES = PROJECT / "target/doc/parablob"
LISTING = PROJECT / "docs/api.txt"

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
SECTION = re.compile(r'<h2 id="([^"]+)" class="section-header">')


def text(markup: str) -> str:
    without_widgets = re.sub(r"<summary.*?</summary>|<a [^>]*tooltip.*?</a>", "", markup)
    spaced = without_widgets.replace("<div", " <div")
    line = " ".join(html.unescape(re.sub(r"<[^>]*>", "", spaced)).split())
    return line.replace("( ", "(").replace(", )", ")").rstrip(",")


def lines_of(page: str) -> Iterator[str]:
    yield from map(text, DECLARATION.findall(page))
    parts = SECTION.split(page)
    for section, body in zip(parts[1::2], parts[2::2], strict=True):
        for level, markup in HEADER.findall(body):
            line = text(markup)
            is_marker = section == "synthetic-implementations" and re.search("(Send|Sync) ", line)
            is_impl = section in ("trait-implementations", "foreign-impls") and level == "3"
            if section == "implementations" or is_impl or is_marker:
                yield ("  " if level == "3" else "    ") + line.partition(' = "')[0]


def listing() -> list[str]:
    command = ["cargo", "doc", "--quiet", "--no-deps", "--all-features"]
    subprocess.run(command, cwd=PROJECT, check=True)
    lines = []
    for link in re.findall(r'<li><a href="([^"#]+)">', (PAGES / "all.html").read_text()):
        name, found = link.removesuffix(".html"), list(lines_of((PAGES / link).read_text()))
        # What these have beyond their names is listed elsewhere, or is another crate's.
        is_borrowed = name.startswith("type.") or name.endswith("f16")
        lines += [f"# {name}", *(found[:1] if is_borrowed else found)]
    return lines


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        LISTING.write_text("\n".join(listing()) + "\n")
    elif changes := list(difflib.unified_diff(LISTING.read_text().splitlines(), listing(), n=1)):
        sys.exit("\n".join(["The public API differs from docs/api.txt:", *changes]))
