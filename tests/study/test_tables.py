"""A study's tables and plot, from given scores."""

import csv
import itertools
import subprocess
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from nanoelectra.study import markup, plot, sources, tables, tasks
from nanoelectra.study.jobs import Outcome
from nanoelectra.study.models import Amount, Phase, Stage
from nanoelectra.study.results import Cell, Row

import model

END, START = Stage(9, Phase.END, "step 9"), Stage(0, Phase.START, "no training")
LINE = "QA: squad --train_file /home/me/train.json --dev_file dev.json --warmup_ratio 0.2"


def row(name, runs, tokens=None, stage=END, whole=True, rate=3e-4, changed=False):
    amount = Amount(tokens, whole and tokens is not None)
    flops = amount._replace(known=tokens and tokens * 3e7)
    entry = SimpleNamespace(name=name, stage=stage, tokens=amount, flops=flops, is_changed=changed, is_ours=True)
    entry.own_fields = {"layer_passes": 2}
    used = {"lr": rate, "layerwise_decay": 0.8}
    outcomes = [[Outcome(x, "diverged" if x is None else None, {}, used) for x in scores] for scores in runs]
    return Row([entry] * len(runs), {"QA": Cell(outcomes, "f1")})


def report(*rows, against=None):
    shared = {"max_seq_length": 32, "epochs": 2.0, "qa_head": "linear"}
    task = tasks.Task(tasks.read_request(LINE, (3e-4, 1.5e-3)), shared, {}, {})
    return tables.Report(list(rows), [task], 2, against, ["The commit."])


def test_the_tables_state_all_that_a_reader_needs_and_a_column_has_one_form():
    scores, differences, settings, rates = tables.tables(
        report(
            row("base", [[1.0, 3.0], [4.0, 4.0]], 0, START),
            row("base", [[50.0, 52.0], [53.0, 53.0]], 16_000_000),
            row("mine", [[58.0, 60.0], [61.0, 61.0]], 950_000, changed=True, rate=1.5e-3),
            row("more", [[51.96, None]], 2_000_000, whole=False),
            row("theirs", [[40.0, 44.0]], stage=Stage(0, Phase.END, "")),
            against="base",
        )
    )
    assert [scores.headings, *scores.lines] == [
        ["Model", "Weights", "Tokens (10⁶)", "FLOPs (10¹²)", "Runs", "QA, f1"],
        ["base", "no training", "0.00", "0.0", "2 × 2", "3.0 ± 1.4"],
        ["base", "step 9", "16.00", "480.0", "2 × 2", "52.0 ± 1.4"],
        ["mine ‡", "step 9", "0.95", "28.5", "2 × 2", "60.0 ± 1.4"],
        ["more", "step 9", "? + 2.00", "? + 60.0", "1 × 2", "52.0 (1 of 2 diverged)"],
        ["theirs", "", "", "", "1 × 2", "42.0 ± 2.8†"],
    ]
    assert [note.split()[0] for note in scores.notes] == ["Runs", "±", "†", "‡", "?", "mine", "The"]
    assert scores.notes[-2] == "mine has layer_passes=2."
    expected = ["+8.0 [+1.9, +14.1]", "+0.0 [n/a]", "−10.0 [n/a]", "−49.0 [−55.1, −42.9]"]  # 4.303 times the root of 2
    assert [line[-1] for line in differences.lines] == expected
    assert settings.lines == [
        ["QA", "finetune_squad.py", "train.json, dev.json", "--warmup_ratio 0.2", "linear", "3.0e-4, 1.5e-3", "32", "2"]
    ]
    assert [line[-1] for line in rates.lines[1:3]] == ["3.0e-4 (0.80)", "1.5e-3 (0.80)"]


def test_a_column_that_says_nothing_is_left_out():
    scores = tables.tables(report(row("theirs", [[40.0]], stage=Stage(0, Phase.END, ""))))[0]
    assert (scores.headings, scores.alignment) == (["Model", "Runs", "QA, f1"], "lrr")


def test_the_commit_is_named_and_so_is_an_edit_since(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    monkeypatch.setattr(model, "__file__", str(tmp_path / "model.py"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "no commit" in sources.describe_commit()
    Path(model.__file__).write_text("1")
    git("init"), git("add", "."), git("commit", "-m", "First")
    commit = git("rev-parse", "HEAD")[:12]
    assert sources.describe_commit() == f"The code is commit {commit}."
    Path(model.__file__).write_text("22")
    assert sources.describe_commit() == f"The code is commit {commit}, with uncommitted changes."


def test_names_stay_text_in_every_form(tmp_path):
    names = ["=1+1", "a\n|b", "<b>_c_ [d](e) my_run", r"$\input{x}$ 5% & #~^"]
    found = report(*(row(name, [[1.0]], 5) for name in names))
    scores = tables.tables(found)[0]
    markdown = [line.split(" | ")[0][2:].rstrip() for line in markup.as_markdown(scores).splitlines()[4:8]]
    assert markdown == ["=1+1", r"a\\n\|b", r"\<b\>\_c\_ [d\](e) my_run", r"\$\\input{x}\$ 5% \& #\~^"]
    latex = r"\$\textbackslash{}input\{x\}\$ 5\% \& \#\textasciitilde{}\textasciicircum{} & step 9"
    assert latex in markup.as_latex(scores) and markup.as_latex(scores).isascii()
    assert next(csv.DictReader(tables.as_csv(found).splitlines()))["model"] == "'=1+1"
    plot.save(found, "tokens", [tmp_path / "plot.svg"])
    assert set(names[2:]) <= {element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter()}


def test_decayed_ends_and_steps_at_the_full_rate_are_drawn_apart():
    stages = [START, *(Stage(n, phase, "") for n in (1, 2) for phase in (Phase.FULL_RATE, Phase.END))]
    rows = [row("run", [[10.0 * i]], stage.step, stage) for i, stage in enumerate(stages)]
    others = [row("theirs", [[33.0]]), row("more", [[44.0]], 2, whole=False), row("wild", [[None]], 1)]
    [panel] = plot.draw(report(*rows, *others), "tokens").axes
    drawn = [(line.get_linestyle(), list(line.get_ydata())) for line in panel.lines if len(line.get_ydata()) > 1]
    assert drawn == [("-", [20, 40]), (":", [0, 10, 30]), ("--", [33, 33]), ("--", [44, 44])]
    assert [line.get_ydata()[0] for line in panel.lines if line.get_markerfacecolor() == "white"] == [10, 30]


@pytest.mark.parametrize("budgets", [(1e6, 4e6, 16e6), (1e6, 2e6, 3e6), (5, 5e3, 5e6), tuple(range(1, 11))])
def test_budgets_that_grow_by_equal_factors_or_by_equal_steps_are_evenly_spaced(budgets):
    rows = [row("run", [[1.0]], 0, START), *(row("run", [[2.0]], tokens) for tokens in budgets)]
    figure = plot.draw(report(*rows), "tokens")
    figure.draw_without_rendering()
    [panel] = figure.axes
    control, *places = [panel.transData.transform((tokens, 0))[0] for tokens in (0, *budgets)]
    gaps = [right - left for left, right in itertools.pairwise(places)]
    assert gaps == pytest.approx([gaps[0]] * len(gaps))
    assert panel.bbox.x0 < control < places[0] < places[-1] < panel.bbox.x1
    if "log" in panel.get_xlabel():
        assert [float(label.get_text()) for label in panel.get_xticklabels()] == list(panel.get_xticks())


def test_budgets_just_under_round_numbers_have_those_numbers_as_their_ticks():
    rows = [row("run", [[1.0]], 0, START), *(row("run", [[2.0]], tokens) for tokens in (9.97e5, 2.99e6, 9.97e6))]
    [panel] = plot.draw(report(*rows), "tokens").axes
    assert [label.get_text() for label in panel.get_xticklabels()] == ["0", "1e6", "3e6", "1e7"]


def test_models_without_a_known_training_are_drawn_as_bars():
    rows = [row(name, [[score]]) for name, score in {"a": 60.0, "b": -10.0, "c": None}.items()]
    [panel] = plot.draw(report(*rows), "flops").axes
    assert [bar.get_width() for bar in panel.patches] == pytest.approx([60, -10, 0])
    assert [text.get_text() for text in panel.texts] == ["60.0", "-10.0", "diverged"]
