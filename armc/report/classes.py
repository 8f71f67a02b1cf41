"""The views of the accuracy of each class, of the classes that are confused, and of the worst samples."""

from collections.abc import Iterator, Sequence

from armc.facts.accuracy import Accuracy, ClassScore, WorstSample
from armc.report import markup, terminal_parts, words
from armc.report.markup import Markup, section, tag
from armc.report.terminal_parts import Lines, Styled, dim

_CLASSES_SHOWN, _SAMPLES_SHOWN = 12, 3  # in the terminal
_LARGEST_MATRIX = 40
_CLASS_TITLES = ("class", "labels", "program", "float model", "most often taken for")


def in_terminal(accuracy: Accuracy, *, verbose: bool) -> Lines:
    classes = accuracy.task.classes if accuracy.task else []
    has_names = not all(each.name.isdecimal() for each in classes)
    if classes and (has_names or verbose):
        shown = classes if len(classes) <= _CLASSES_SHOWN else sorted(classes, key=_worst_first)[:_CLASSES_SHOWN]
        rows: list[Sequence[Styled]] = [list(map(dim, _CLASS_TITLES)), *map(_class_row, shown)]
        yield terminal_parts.table(rows, right=[1, 2, 3])
        if len(shown) < len(classes):
            yield terminal_parts.and_more(len(classes) - len(shown))
    for sample in accuracy.worst_samples[:_SAMPLES_SHOWN]:
        if verbose or sample.is_lost or not accuracy.is_sound:
            place = f"{sample.file} (sample {sample.number})" if sample.file else f"sample {sample.number}"
            yield terminal_parts.line(dim("worst  "), place, dim(f"  {words.decibels(sample.snr_db)}{_answer(sample)}"))


def on_page(accuracy: Accuracy) -> Iterator[Markup]:
    classes = accuracy.task.classes if accuracy.task else []
    if classes:
        rows = [(*_class_row(each), markup.bar(each.program / each.samples)) for each in classes]
        yield section("Top-1 for each class", markup.table((*_CLASS_TITLES, ""), rows))
    names = list(dict.fromkeys([*(each.name for each in classes), *(x for each in classes for x in each.taken_for)]))
    if 0 < len(names) <= _LARGEST_MATRIX:
        legend = tag("p", "Each row is a label, and each column the class that the program gives.")
        matrix = [(each.name, *(_cell(each, name) for name in names)) for each in classes]
        yield section("Confusion matrix", legend, markup.table(("", *names), matrix))
    if accuracy.worst_samples:
        titles = ("sample", "file", "signal to noise", "label", "float model", "program")
        worst = [
            (x.number, x.file or "", words.decibels(x.snr_db), x.label or "", x.float_model or "", x.program or "")
            for x in accuracy.worst_samples
        ]
        yield section("Worst samples", markup.table(titles, worst))


def _class_row(score: ClassScore) -> tuple[str, ...]:
    mistake = max(score.taken_for, key=score.taken_for.__getitem__, default="")
    shares = (f"{right / score.samples:.1%}" for right in (score.program, score.float_model))
    return score.name, f"{score.samples:,}", *shares, mistake


def _worst_first(score: ClassScore) -> tuple[float, float]:
    return (score.program - score.float_model) / score.samples, score.program / score.samples


def _answer(sample: WorstSample) -> str:
    return f", {sample.label} taken for {sample.program}" if sample.label != sample.program else ""


def _cell(score: ClassScore, name: str) -> Markup:
    is_right = name == score.name
    count = score.program if is_right else score.taken_for.get(name, 0)
    if not count:
        return tag("small", "·")
    return tag("b", f"{count:,}", class_="good" if is_right else "bad")
