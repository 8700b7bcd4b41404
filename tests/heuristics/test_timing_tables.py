"""A timing table loses no row, pools no two devices and misreads no unit, or else raises an error."""

import pandas as pd
import pytest

from workbench.heuristics import Timings
from workbench.support.errors import WorkbenchError

HEADER = "m,n,k,m0,n0,k0"
FIRST, SECOND, THIRD = "64,64,32,2,4,4", "64,64,32,4,4,4", "8,64,32,4,4,4"


@pytest.fixture
def read_seconds(tmp_path):
    def read_seconds(*lines, **options):
        (path := tmp_path / "times.csv").write_bytes("\n".join(lines).encode())
        return pytest.approx(sorted(seconds for *_, seconds in Timings.read_csv(path, **options)))

    return read_seconds


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, 1)
            for name in ("time", "median", "Time [s]", "time_min", "sec/run", "time (p50)", "gpu time")
        ),
        *(
            (name, 1e-3)
            for name in ("time (msec)", "ms_per_run", "ms/op", "TimeMs", "time/ms", "millis", "timems")
        ),
        *(
            (name, 1e-3)
            for name in ("Time in milli-seconds", "mean ms (warm)", "min_ms", "time (mS)", "t/ms")
        ),
        *((name, 1e-6) for name in ("time_usec", "time (µs)", "us_p99", "uSec", "Time (microsecond)")),
        *((name, 1e-9) for name in ("ns/op", "nanos", "nsecs")),
    ],
)
def test_unit_in_column_name(read_seconds, name, expected):
    assert read_seconds(f"{HEADER},{name}", f"{FIRST},1", columns={"seconds": name}) == [expected]


@pytest.mark.parametrize(
    "name",
    [
        "time (cycles)",
        "GFLOPS",
        "ops/s",
        "runs_per_ms",
        "time (min)",
        "time (10 ms)",
        "s x1000",
        "ms per 100 runs",
        "time (Âµs)",
        "Zeit (Millisekunden)",
        "ms or us",
    ],
)
def test_unclear_unit_needs_the_option(read_seconds, name):
    lines = f"{HEADER},{name}", f"{FIRST},1"
    with pytest.raises(WorkbenchError, match=r"line 1: The column .* unit='ms'"):
        read_seconds(*lines, columns={"seconds": name})
    assert read_seconds(*lines, columns={"seconds": name}, unit="us") == [1e-6]


@pytest.mark.parametrize(
    "lines",
    [
        (f"{HEADER},time,unit", f"{FIRST},900,us", f"{SECOND},1.5,ms"),
        (f"Time Unit,{HEADER},time", f"µs,{FIRST},900", f"MSEC,{SECOND},1.5", f",{THIRD},"),
        (f"{HEADER},time", f"{FIRST},900us", f"{SECOND},1.5 ms"),
        (f"{HEADER},time", ",,,,,,(ms)", f"{FIRST},0.9", f"{SECOND},1.5"),
        ("All times in ms", f"{HEADER},time (msec)", f"{FIRST},0.9 ms", f"{SECOND},1.5"),
        (f"run,{HEADER},ms", f"#1,{FIRST},0.9", "# warm from here, 2 runs", f"#b,{SECOND},1.5"),
        (f"{HEADER},ms", f"{FIRST},0.9", f"#{THIRD},7", f"# {THIRD},7", f"{SECOND},1.5"),
        (f"{HEADER},ms,note", f'{FIRST},0.9,"two\nlines"', f'{SECOND},1.5,5" screen'),
        (f"{HEADER},ms", f"{FIRST},0.9", f"\ufeff{HEADER.upper()},MS", f"{SECOND},1.5", THIRD),
        tuple(line.replace(",", " ") for line in (f"#,{HEADER},ms", f"{FIRST},0.9", f"{SECOND},1.5")),
        tuple(
            line.replace(",", "|")
            for line in (f",{HEADER},ms,", ",---" * 7, f",{FIRST},0.9,", f",{SECOND},1.5,")
        ),
        (f"gpu,gpu temperature,{HEADER},ms", f"g76,41,{FIRST},0.9", f"G76,47,{SECOND},1.5"),
        ("```csv", f"{HEADER},ms", f"{FIRST},０．９", f"{SECOND},1.5", "```"),
    ],
    ids=range(13),
)
def test_variants_of_one_table_give_the_same_times(read_seconds, lines):
    assert read_seconds(*lines) == [9e-4, 1.5e-3]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ((f"{HEADER},time,unit", f"{FIRST},1,cycles"), "line 2: 'cycles' is not a unit"),
        ((f"{HEADER},time,unit", f"{FIRST},1,ms", f"{SECOND},1,"), "line 3: The time has no unit"),
        ((f"{HEADER},time", f"{FIRST},1", f"{SECOND},1 ms"), "line 2: The time has no unit"),
        ((f"{HEADER},time_ms,unit", f"{FIRST},1,us"), "line 2: The unit 'us' conflicts"),
        (("# All times in ms", f"{HEADER},time", f"{FIRST},1"), "line 1: .* Pass unit='ms'"),
        ((f"{HEADER},time", ",,,,,,ms", f"{FIRST},1", ",,,,,,us"), "line 4: .* unit 'us'"),
        ((f"{HEADER},time,note", f'{FIRST},1,"first', f"{SECOND},2,x"), "line 2: The quote before 'first'"),
        ((f"{HEADER},time,note", f'{FIRST},1,"', f'{SECOND},2,"', f"{THIRD},3,"), "line 2: The quote"),
        ((f"{HEADER},note,time", f"{FIRST},a,1", f'{SECOND},"b,2'), "line 3: The quote"),
        ((f"{HEADER},time", f"{FIRST},1", "64,64,32,4,4,3"), "line 3: .* 6 of the header's 7 cells"),
        ((f"{FIRST},1", f"{HEADER},time", f"{SECOND},2"), "line 1: .* above the header on line 2"),
        ((f"{HEADER},ms", f"{FIRST},1", f"{HEADER},us", f"{SECOND},2"), "line 3: This header differs"),
        ((f"run,{HEADER},time", f"a,{FIRST},1", f"# b,{SECOND},2"), "line 3: '# b' may be a label"),
        ((f"time,{HEADER}", f"1,{FIRST}", f"#DIV/0!,{SECOND}"), "line 3: The time '#DIV/0!'"),
        (
            ("# gpu: g76", f"{HEADER},time", f"{FIRST},1", "# gpu: g52", f"{THIRD},2"),
            "line 1 and line 4 differ",
        ),
        ((f"run,{HEADER},time", f"a,{FIRST},1", f"Total,{FIRST},1"), "line 3: The row 'Total'"),
    ],
    ids=range(16),
)
def test_ambiguous_table_names_the_line(read_seconds, lines, message):
    with pytest.raises(WorkbenchError, match=message):
        read_seconds(*lines)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        *((name, "a", "b") for name in ("GPU", "Device Name", "hostname", "SoC", "cpu_model", "test board")),
        ("num_threads", "1", "4"),
        ("Gerät", "Adreno 640", "Adreno 650"),
        ("", "g76", "g52"),
        ("format", "fp16", "fp32"),
    ],
)
def test_devices_are_not_pooled(read_seconds, name, first, second):
    lines = f"{name},{HEADER},time", f"{first},{FIRST},1", f"{second},{THIRD},2"
    with pytest.raises(WorkbenchError, match=f"line 2 and line 3 differ in '{name}'"):
        read_seconds(*lines)
    assert read_seconds(*lines, where={name: second}) == [2]
    assert read_seconds(*lines, ignore=[name]) == [1, 2]


@pytest.mark.parametrize(
    ("selected", "other", "value"),
    [("SD 865", "SD 865+", "sd  865"), ("1.1", "1.10", "1.1"), ("4.0", "-4", 4), ("yes", "no", True)],
)
def test_where_matches_the_complete_value(read_seconds, selected, other, value):
    lines = f"device,{HEADER},time", f"{selected},{FIRST},1", f"{other},{FIRST},3"
    assert read_seconds(*lines, where={"device": value}) == [1]


def test_where_drops_no_row_silently(read_seconds):
    lines = f"device,{HEADER},time", f"g76,{FIRST},1", f",{SECOND},3"
    with pytest.raises(WorkbenchError, match="line 3: The cell of 'device' is empty"):
        read_seconds(*lines, where={"device": "g76"})
    with pytest.raises(WorkbenchError, match=r"No row has 'g-76' .* Did you mean 'g76'"):
        read_seconds(*lines, where={"device": "g-76"})


def test_frame_with_a_unit_column():
    frame = pd.DataFrame([["#1", 8, 8, 8, 2, 4, 4, 1.5, "ms"]], columns=f"run,{HEADER},time,unit".split(","))
    assert Timings.from_frame(frame).seconds.tolist() == [[1.5e-3]]
