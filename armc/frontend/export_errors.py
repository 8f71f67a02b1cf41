"""Says why torch.export failed in the user's terms: the line, and what to write in its place."""

import contextlib
import io
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from torch.nn.utils.rnn import PackedSequence

from armc.core.errors import ArmcError, first_line
from armc.core.sources import frames_of, user_frame, user_line
from armc.ops.recurrent import PACKED_SEQUENCE, PACKED_SEQUENCE_REMEDY

_FROM_DATA = r"Could not guard on data-dependent|Data-dependent branching|Could not extract specialized integer"
_FLOW = "the model's control flow depends on a tensor's data."
# What torch says and what the user's line says; then the cause and the remedy. The first that matches counts.
_KNOWN = (
    (_FROM_DATA, r"\b(while|for)\b", _FLOW, "Write the loop with torch.while_loop, or give it a fixed length."),
    (
        _FROM_DATA,
        r"\b(if|elif|assert)\b",
        _FLOW,
        "Use torch.cond, which runs one side, or torch.where, which computes both. Leave a check of the data out.",
    ),
    (
        f"{_FROM_DATA}|Pending unbacked symbols",
        "",
        "a tensor's value is read into Python, where it sets a shape, an index or a choice.",
        "Shapes are static: keep the value in a tensor, and use index_select, a mask or torch.where.",
    ),
    (
        r"\.numpy\(\) is not supported|Cannot access data pointer",
        "",
        "a tensor is handed to code outside torch, which cannot be traced.",
        "Write that step with torch's operators, or move it to the firmware.",
    ),
    (
        "in output, which is not a known type",
        "",
        "the model returns an object that torch.export cannot take apart.",
        "Return tensors, or tuples, lists, dicts or dataclasses of them.",
    ),
    (
        "Unmatched output spec|Expected same number of outputs|Unable to merge|to have (the )?same",
        "cond|while_loop",
        "its two functions do not give alike results.",
        "Return the same number of tensors from both, with the same types and shapes.",
    ),
    (
        "aliasing during higher order op|might be aliasing",
        "",
        "torch does not let a loop or a branch return an operand as it is, or one tensor twice.",
        "Return a clone(), which costs the program nothing.",
    ),
    (
        "Attempting to use FunctionalTensor on its own",
        "",
        "torch cannot trace torch.tensor() inside a branch or a loop.",
        "Use torch.zeros or torch.full there.",
    ),
)
_OTHERWISE = "Rewrite that step with plain tensor operators. -v shows all that torch says."


@contextlib.contextmanager
def explained(subject: str, folder: Path | None) -> Iterator[None]:
    """torch prints the graph that it got so far. That goes with the traceback, for whoever asks to see it."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            yield
    except ArmcError:
        raise
    except (Exception, SystemExit) as error:
        message = _message(error, subject, folder)
        error.add_note(printed.getvalue())
        raise ArmcError(message) from error
    sys.stderr.write(printed.getvalue())


def _is_about_packed_sequence(error: BaseException) -> bool:
    """torch fails wherever the packed tensor is first used, and does not name it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        holds_one = any(isinstance(value, PackedSequence) for value in frame.f_locals.values())
        if holds_one or frame.f_code.co_name == "pack_padded_sequence":
            return True
    return False


def _message(error: BaseException, subject: str, folder: Path | None) -> str:
    # Where torch interprets the user's code and does not run it, the frames are in its message.
    frames = [(each.filename, each.lineno or 0) for each in traceback.extract_tb(error.__traceback__)]
    frames += frames_of(str(error))
    place, line = user_line(frames, folder), linecache.getline(*user_frame(frames, folder) or ("", 0))
    if _is_about_packed_sequence(error):
        return f"{place}: {PACKED_SEQUENCE}\n{PACKED_SEQUENCE_REMEDY}".removeprefix(": ")
    cause, remedy = next(
        (known[2:] for known in _KNOWN if re.search(known[0], str(error)) and re.search(known[1], line)),
        (f"torch.export could not trace {subject}: {type(error).__name__}: {first_line(error)}", _OTHERWISE),
    )
    return f"{place}: {cause}\n{remedy}" if place else f"{cause}\n{remedy}"
