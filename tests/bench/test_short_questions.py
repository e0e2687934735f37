"""bench/short_questions.py."""

import json
import random

import samples
from harness import load, run

import model


def test_each_answer_keeps_its_place_in_one_row_and_no_article_is_on_both_sides(tmp_path, shards):
    rng = random.Random(0)
    articles = []
    for number in range(12):
        sentences = [" ".join(rng.choices(samples.WORDS, k=8)).capitalize() + "." for _ in range(20)]
        context = " ".join(sentences)
        questions = []
        for i, sentence in enumerate(sentences):
            answer = {"text": sentence[:-1], "answer_start": context.index(sentence)}
            questions.append({"id": f"{number} {i}", "question": "Which?", "answers": [answer]})
        articles.append({"title": "t", "paragraphs": [{"context": context, "qas": questions}]})
    (tmp_path / "train.json").write_text(json.dumps({"data": articles}))
    run("bench/short_questions", tmp_path / "train.json", "--tokenizer", shards, "--output", tmp_path)

    tokenizer = model.load_tokenizer(str(shards))
    for name, expected in (("tune", {3, 9}), ("fit", set(range(12)) - {3, 9})):
        paragraphs = load(tmp_path / f"{name}.json")["data"][0]["paragraphs"]
        assert len(paragraphs) == 20 * len(expected)
        for paragraph in paragraphs:
            [question] = paragraph["qas"]
            [answer] = question["answers"]
            assert int(question["id"].split()[0]) in expected
            assert paragraph["context"][answer["answer_start"] :].startswith(answer["text"])
            assert len(tokenizer.encode(question["question"], paragraph["context"]).ids) <= 128
