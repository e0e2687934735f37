"""SQuAD's training file to a quick task for tuning the recipe, which leaves the dev set untouched.

    python bench/short_questions.py train-v1.1.json --tokenizer shards --output quick

Each passage is cut to the sentences round its answer, so that it fits one row with its question. tune.json takes its
questions from every sixth article, and fit.json from the others.
"""

import argparse
import json
import random
import re
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
import model as m

_BETWEEN_SENTENCES = re.compile(r'[a-z)][.?!]"? (?="?[A-Z])')
_ROOM = 125  # tokens in a row of 128, without the special ones


def _shortened(context: str, question: dict[str, Any], tokenizer: Tokenizer, rng: random.Random) -> Any:
    """Return a paragraph with this question alone, or None if even its answer's sentences don't fit."""

    def size(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False).ids)

    answer = question["answers"][0]
    start = answer["answer_start"]
    end = start + len(answer["text"])
    cuts = [0, *(gap.end() for gap in _BETWEEN_SENTENCES.finditer(context)), len(context)]
    first = max(i for i, cut in enumerate(cuts) if cut <= start)
    last = min(i for i, cut in enumerate(cuts) if cut >= end)
    room = _ROOM - size(question["question"])
    if size(context[cuts[first] : cuts[last]]) > room:
        return None

    for _ in range(8):  # it grows on a random side, so that the answer's place gives nothing away
        leftward = rng.random() < 0.5
        new_first = max(0, first - 1) if leftward else first
        new_last = last if leftward else min(len(cuts) - 1, last + 1)
        if size(context[cuts[new_first] : cuts[new_last]]) <= room:
            first, last = new_first, new_last
    moved = answer | {"answer_start": start - cuts[first]}
    return {"context": context[cuts[first] : cuts[last]], "qas": [question | {"answers": [moved]}]}


def _sample(articles: list[Any], count: int, tokenizer: Tokenizer, rng: random.Random) -> dict[str, Any]:
    """Return up to `count` of the articles' questions, in SQuAD's format."""
    pairs = []
    for article in articles:
        for paragraph in article["paragraphs"]:
            pairs += [(paragraph["context"], question) for question in paragraph["qas"]]
    rng.shuffle(pairs)
    paragraphs = []
    for context, question in pairs:
        paragraph = _shortened(context, question, tokenizer, rng)
        if paragraph:
            paragraphs.append(paragraph)
        if len(paragraphs) == count:
            break
    return {"data": [{"title": "short", "paragraphs": paragraphs}]}


@m.clean_exit()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_file", type=Path, help="SQuAD 1.1's training file")
    parser.add_argument("--tokenizer", required=True, help="shards or a model, whose tokens measure a row")
    parser.add_argument("--output", type=Path, required=True, help="a folder for fit.json and tune.json")
    args = parser.parse_args()

    articles = m.read_json(args.train_file)["data"]
    tokenizer = m.load_tokenizer(args.tokenizer)
    rng = random.Random(0)
    others = [article for i, article in enumerate(articles) if i % 6 != 3]
    args.output.mkdir(parents=True, exist_ok=True)
    for name, own, count in (("tune.json", articles[3::6], 2000), ("fit.json", others, 4800)):
        (args.output / name).write_text(json.dumps(_sample(own, count, tokenizer, rng)))


if __name__ == "__main__":
    main()
