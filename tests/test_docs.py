"""The manual agrees with the code, and with itself."""

import os
import re
from pathlib import Path

import pytest

from docs.generate import pages
from tests.support.walks import agrees, follow

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("captioner/*/*.md")]


def test_the_generated_pages_are_up_to_date():
    for name, content in pages().items():
        # Click wraps its lines a little differently from one version to the next.
        assert (ROOT / "docs" / name).read_text().split() == content.split(), "run `make docs`"


def prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link, name, anchor in re.findall(r"\]\(((?!https?:)([^)#]*)#?([^)]*))\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


WALK = """Save this as `a.txt`:

```text
12 apples, and so on
```

```sh
exit 1
```

```console
$ cat \\
    a.txt
3 apples, ...
$ true
$ echo bus-027a.png -1.5
bus-...png 2
```
"""


def test_a_walk_fails_if_a_command_does_or_prints_something_else(tmp_path):
    follow(WALK, tmp_path, os.environ, 60)
    for old, new in [("3 apples", "3 pears"), ("$ true", "$ false"), ("$ true", "$ echo more")]:
        with pytest.raises(AssertionError):
            follow(WALK.replace(old, new), tmp_path, os.environ, 60)


def test_a_walk_takes_any_verdict_but_needs_one():
    shown = "| mine | -14.9 (-69.5 to +43.6) | Cannot tell |\n"
    assert agrees(shown, "| mine | -34.7 (-61.5 to -9.5) † | Contradicted |\n")
    assert agrees(shown, "| mine | +34.7 (+9.5 to +61.5) † | Supported |\n")
    assert not agrees(shown, "| mine | -14.9 (-69.5 to +43.6) ‡ | Cannot tell |\n")
    assert not agrees(shown, "| mine | -14.9 (-69.5 to +43.6) | Not complete |\n")
