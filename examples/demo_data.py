"""Writes the demo's corpus and questions, from the English that ships inside Python: its reference and docstrings.

The questions are synthetic: each asks for the word after a phrase. Training and dev ones come from different passages.
"""

import ast
import json
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any


def _texts() -> Iterator[str]:
    yield from (topics[name] for name in sorted(topics))
    library = Path(sysconfig.get_path("stdlib"))
    for file in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if file.parent.name not in ("test", "site-packages"):
            nodes = ast.walk(ast.parse(file.read_bytes()))
            documented = (node for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
            yield "\n\n".join(ast.get_docstring(node) or "" for node in documented)


def _paragraphs(text: str) -> list[str]:
    """Prose only: no headings, tables or code."""
    blocks = (" ".join(block.split()) for block in text.split("\n\n"))
    return [
        block for block in blocks if len(re.findall(r"[a-z]+ ", block)) >= 8 and not re.search(r"--|::=|>>>", block)
    ]


def _ask(paragraph: str, rng: random.Random) -> dict[str, Any]:
    words = paragraph.split()[:24]
    place = rng.randrange(3, len(words))
    answer = {"text": words[place], "answer_start": len(" ".join(words[:place])) + 1}
    question = {"question": f"What follows {' '.join(words[place - 3 : place])}?", "answers": [answer]}
    return {"context": " ".join(words), "qas": [question]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    documents = list(filter(None, map(_paragraphs, _texts())))
    (folder / "corpus.txt").write_text("\n\n".join("\n".join(lines) for lines in documents), encoding="utf-8")
    rng = random.Random(0)
    passages = [_ask(paragraph, rng) for paragraph in sorted({line for lines in documents for line in lines})]
    rng.shuffle(passages)
    for i, passage in enumerate(passages):
        passage["qas"][0]["id"] = str(i)
    for name, part in (("train", passages[200:]), ("dev", passages[:200])):
        (folder / f"{name}.json").write_text(json.dumps({"data": [{"title": "Python", "paragraphs": part}]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
