"""Writes the demo's corpus and questions, from the language reference that ships inside Python.

A question asks for the words that follow a phrase. Training and dev questions come from different passages.
"""

import json
import random
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any


def _paragraphs(topic: str) -> list[str]:
    """Prose only: no headings, tables or code."""
    blocks = (" ".join(block.split()) for block in topic.split("\n\n"))
    return [
        block for block in blocks if len(re.findall(r"[a-z]+ ", block)) >= 8 and not re.search(r"--|::=|>>>", block)
    ]


def _ask(paragraph: str, rng: random.Random) -> dict[str, Any]:
    words = paragraph.split()[:24]
    context, questions = " ".join(words), []
    for place in rng.sample(range(2, len(words) - 1), 2):
        answer = {"text": " ".join(words[place : place + 2]), "answer_start": len(" ".join(words[:place])) + 1}
        questions.append({"question": f"What follows {' '.join(words[place - 2 : place])}?", "answers": [answer]})
    return {"context": context, "qas": questions}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    documents = [_paragraphs(topics[name]) for name in sorted(topics)]
    (folder / "corpus.txt").write_text("\n\n".join("\n".join(lines) for lines in documents), encoding="utf-8")
    rng = random.Random(0)
    passages = [_ask(paragraph, rng) for paragraph in sorted({line for lines in documents for line in lines})]
    rng.shuffle(passages)
    for name, part in (("train", passages[100:]), ("dev", passages[:100])):
        (folder / f"{name}.json").write_text(json.dumps({"data": [{"title": "Python", "paragraphs": part}]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
