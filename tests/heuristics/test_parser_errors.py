"""Corrupt each line of a `.mlgo` file, and check which line the error names."""

import re

import pytest

from workbench.heuristics import Heuristics
from workbench.support.errors import WorkbenchError

LINES = """\
<header>
gemm-version, [1,2,1]
ip-type, gpu
</header>
<heuristics-table>
10, g76, 8, f32, best-performance, static, gemm-type, [m,n,k,b]
1, g76, 8, f32, best-performance, static, gemm-config-reshaped, [m,n,k,b]
</heuristics-table>
<heuristic, 10>
b, 0, var, m, <=, num, 4., 2, 1
b, 1, var, b, >, num, 1., 3, 12
b, 2, var, r_mn, <, num, 0.25, 5, 13
l, 3, gemm-type, reshaped-only-rhs
l, 12, gemm-type, reshaped
l, 5, gemm-type, reshaped
l, 13, gemm-type, reshaped-only-rhs
</heuristic>
<heuristic, 1>
l, 1, gemm-config-reshaped, [4,4,4,2,4,1,0,1,0]
l, 2, gemm-config-reshaped, [8,4,4,2,4,1,0,1,0]
b, 0, var, k, <=, num, 512., 1, 2
</heuristic>""".splitlines()


def get_error(index, replacement, separator="\n"):
    try:
        Heuristics.parse(separator.join([*LINES[:index], replacement, *LINES[index + 1 :]]))
    except WorkbenchError as error:
        return str(error)
    return None


@pytest.mark.parametrize("separator", ["\n", "\r\n\r\n", "\n# comment\n", "\r"])
def test_error_names_the_truncated_line(separator):
    for index, line in enumerate(LINES):
        expected = f"line {index * len(separator.splitlines()) + 1}"
        for length in range(1, len(line)):
            error = get_error(index, line[:length], separator)
            if line[:length].endswith("gemm-type, reshaped"):
                assert error is None
            elif "two parents" in error:  # A truncated id makes two branches conflict.
                assert re.search(rf"{expected}\b", error)
            else:
                assert error.startswith(f"{expected}: "), (line[:length], error)


@pytest.mark.parametrize(
    "replacement", ["", "x", "77", "1", "0.5", "]", "[", "b", "l", "{0},{0}", "<heuristic"]
)
def test_error_names_the_line_of_a_replaced_token(replacement):
    error_count = 0
    for index, line in enumerate(LINES):
        for token in re.finditer(r"[\[\]]|\d+\.?\d*|[^\s,\[\]]+", line):
            corrupted = line[: token.start()] + replacement.format(token[0]) + line[token.end() :]
            if corrupted and (error := get_error(index, corrupted)):
                error_count += 1
                assert re.search(rf"line {index + 1}\b", error), (corrupted, error)
    assert error_count > 50


def test_a_record_may_span_lines():
    assert get_error(9, "b, 0, var,\nb, <=,\nnum, 4.,\n2, 1") is None
    assert get_error(9, "b, 0, var,\nb, <=,\nnumber, 4.,\n2, 1").startswith("line 12: Expected 'num'")


def test_error_gives_the_syntax_of_a_truncated_record():
    expected = "line 13: The line is truncated after 'l, 3,'. Complete it: l, id, heuristic type, value"
    assert get_error(12, "l, 3,") == expected
