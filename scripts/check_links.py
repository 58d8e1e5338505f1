"""Fail if a page of the built site points to a file that is not there."""

import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

site = Path(sys.argv[1])
pages, broken = sorted(site.rglob("*.html")), set()
for page in pages:
    for target in map(urlsplit, re.findall(r'<(?:a|img)\b[^>]*?\b(?:href|src)="([^"]+)"', page.read_text("utf-8"))):
        folder = site if target.path.startswith("/") else page.parent
        if target.path and not target.scheme and not (folder / unquote(target.path).lstrip("/")).exists():
            broken.add(f"{page}: {target.path}")
print(*sorted(broken), f"{len(pages)} pages, {len(broken)} broken links", sep="\n")
sys.exit(bool(broken) or not pages)
