"""Dates, times of day, and the time and group columns."""

import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.dataset import read_new_rows
from lwrdg_cli.datasets.date_parser import DateFormat, parse_dates, parse_time_column
from lwrdg_cli.errors import UserError
from tests.datasets.support import save_file

ROWS = 36
TABLE = pd.DataFrame(np.random.default_rng(1).normal(size=(ROWS, 2)), columns=["a", "y"])
DAYS = pd.date_range("2024-01-01", periods=ROWS // 3, freq="7D").repeat(3)
TIMESTAMPS = pd.date_range("2024-03-05 06:30", periods=ROWS, freq="17h")
MONTHS = pd.date_range("1995-01-01", periods=ROWS, freq="MS")
PATIENTS = np.arange(ROWS) % 12 + 100


def get_dates(rows):
    [(_, dates)] = rows.inputs.select_dtypes("datetime").items()
    return dates.tolist()


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "lwrdg_cli")

    def read(columns, **options):
        path = save_file(tmp_path, TABLE.assign(**columns).to_csv(index=False))
        return read_dataset(path, ColumnOptions(["y"], **options))

    return read


@pytest.fixture
def read_new(tmp_path):
    return lambda text, dataset, copy=(): read_new_rows(
        save_file(tmp_path, text, "new.csv"), dataset.schema, ColumnOptions(["y"]), copy
    )


@pytest.mark.parametrize(
    ("timestamps", "form"),
    [
        *((DAYS, form) for form in ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y"]),
        *((DAYS, form) for form in ["%b %d, %Y", "%d-%b-%y", "%A, %d %B %Y", "%d%b%Y", "%Y%m%d", "%G-W%V"]),
        *((TIMESTAMPS, form) for form in ["%Y-%m-%dT%H:%M:%SZ", "%Y%m%dT%H%M%S", "%d.%m.%Y %H:%M"]),
        *(
            (TIMESTAMPS, form)
            for form in ["%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M+05:30", "%Y%m%d%H%M", "%F %R CEST"]
        ),
        (DAYS, "%Y%m%dT%H%M%S"),
        (pd.date_range("2024-05-01", periods=12).repeat(3), "%d %b %Y"),
        *((MONTHS, form) for form in ["%Y-%m", "%b-%y", "%B %Y", "%m/%Y", "%Y%m", "%d.%m.%Y"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dates_parse_in_common_formats(read, timestamps, form):
    dataset = read({"date": timestamps.strftime(form)})
    assert dataset.inputs["date"].tolist() == timestamps.tolist()
    assert dataset.digest == read({"date": timestamps}).digest != read({"date": timestamps[::-1]}).digest


@pytest.mark.parametrize(
    ("origin", "unit", "pattern"),
    [("1899-12-30", "1D", "excel"), ("1970-01-01", "1s", "unix"), ("1970-01-01", "1ms", "unix")],
)
def test_day_and_second_counts_need_date_format(read, caplog, origin, unit, pattern):
    counts = (TIMESTAMPS - pd.Timestamp(origin)) / pd.Timedelta(unit)
    assert get_dates(read({"timestamp": counts}, date_format=[f"timestamp={pattern}"])) == TIMESTAMPS.tolist()
    assert read({"timestamp": counts}).inputs["timestamp"].dtype == float
    assert f"--date-format timestamp={pattern}" in caplog.text


@pytest.mark.parametrize("form", ["%H:%M", "%H.%M.%S", "%I:%M:%S %p"])
def test_date_and_time_columns_are_joined(read, read_new, form):
    dataset = read({"day": TIMESTAMPS.date, "at": TIMESTAMPS.strftime(form)})
    assert list(dataset.inputs) == ["a", "day"]
    assert get_dates(dataset) == TIMESTAMPS.tolist()
    assert get_dates(read_new("at,a,day\n18:00,1,2025-01-02\n", dataset))[0] == pd.Timestamp(
        "2025-01-02 18:00"
    )


def test_time_of_day_alone_is_hours(read, read_new):
    dataset = read({"at": TIMESTAMPS.strftime("%H:%M")})
    assert dataset.inputs["at"][:2].tolist() == [6.5, 23.5]
    assert read_new("a,at\n1,1:15 pm\n", dataset).inputs["at"][0] == 13.25


def test_workbook_dates_keep_their_type(tmp_path):
    TABLE.assign(when=TIMESTAMPS).to_excel(tmp_path / "a.xlsx", index=False)
    assert get_dates(read_dataset(tmp_path / "a.xlsx", ColumnOptions(["y"]))) == TIMESTAMPS.tolist()


def test_unnamed_date_index_is_kept(tmp_path):
    path = save_file(tmp_path, TABLE.set_index(DAYS).to_csv())
    assert get_dates(read_dataset(path, ColumnOptions(1))) == DAYS.tolist()


def test_zones_convert_to_training_offset(read, read_new):
    zoned = TIMESTAMPS.tz_localize("Europe/Berlin")
    dataset = read({"when": zoned})
    assert get_dates(dataset) == zoned.tz_convert("+01:00").tz_localize(None).tolist()
    assert get_dates(read_new("a,when\n1,2025-01-02T11:00Z\n", dataset))[0] == pd.Timestamp(
        "2025-01-02 12:00"
    )


def test_ambiguous_date_order_raises(read):
    columns = {"when": MONTHS.strftime("%d/%m/%Y")}
    with pytest.raises(UserError, match=r"line \d+: column 'when' .* --date-order dmy or --date-order mdy"):
        read(columns)
    assert get_dates(read(columns, date_order="dmy")) == MONTHS.tolist()
    with pytest.raises(UserError, match="column 'when'"):  # another column may come from another source
        read(columns | {"paid": DAYS.strftime("%d/%m/%Y")})
    assert "when" not in read(columns, ignore=["when"]).inputs


@pytest.mark.parametrize(("form", "expected"), [("%d/%m/%Y", "2025-02-01"), ("%m/%d/%Y", "2025-01-02")])
def test_new_rows_use_training_date_order(read, read_new, form, expected):
    dataset = read({"when": DAYS.strftime(form)})
    assert get_dates(read_new("a,when\n1,01/02/2025\n", dataset))[0] == pd.Timestamp(expected)
    with pytest.raises(UserError, match="line 3: column 'when' holds '13/13/2025'"):
        read_new("a,when\n1,01/02/2025\n1,13/13/2025\n", dataset)


def test_mixed_date_orders_raise(read):
    with pytest.raises(UserError, match=r"line 2: column 'when' holds '01/31/2024', which is not a date in"):
        read({"when": ["01/31/2024", *DAYS[1:].strftime("%d/%m/%Y")]})


def test_hour_24_is_next_midnight(read):
    assert get_dates(read({"when": DAYS.strftime("%F 24:00")})) == (DAYS + pd.Timedelta(days=1)).tolist()


def test_seasons_are_not_dates(read):
    seasons = [f"20{year:02}-{year + 1:02}" for year in range(18)] * 2
    assert read({"season": seasons}).inputs["season"].tolist() == seasons


def test_word_among_dates_is_missing_and_reported(read, caplog):
    assert read({"when": ["unknown", *TIMESTAMPS[1:]]}).inputs["when"].isna().sum() == 1
    assert "no date in 1 cell ('unknown')" in caplog.text


@pytest.mark.parametrize(
    "columns",
    [{"when": DAYS.where(TABLE.index < 20)}, {"when": DAYS[0]}],
    ids=["gaps", "constant"],
)
def test_sparse_or_constant_date_is_input(read, columns):
    assert read(columns).inputs.dtypes.iloc[-1].kind == "M"


def test_time_is_stated_not_inferred(read):
    assert read({"sent": TIMESTAMPS}).time is None
    assert read({"ordered": DAYS, "sent": TIMESTAMPS}, time="SENT").time.tolist() == TIMESTAMPS.tolist()


def test_stated_time_may_be_numeric(read):
    assert read({"id": range(ROWS)}, time="id").time.tolist() == list(range(ROWS))
    with pytest.raises(UserError, match="neither dates nor numbers"):
        read({"soil": "loam"}, time="soil")


@pytest.mark.parametrize("name", ["subject#", "patient_id", "PatientID", "station", "id", "Site No."])
def test_group_is_stated_not_named(read, name):
    dataset = read({name: PATIENTS}, group=name)
    assert dataset.group.name == name
    assert dataset.inputs[name].tolist() == PATIENTS.astype(str).tolist()
    assert read({name: PATIENTS}).group is None


@pytest.mark.parametrize("name", ["patient_id", "age", "key", "acid", "station_height"])
def test_repeating_integers_are_numeric(read, name):
    dataset = read({name: PATIENTS})
    assert (dataset.group, dataset.inputs[name].dtype) == (None, float)


def test_large_group_only_splits(tmp_path):
    path = save_file(
        tmp_path, "user,x,y\n" + "".join(f"{row // 2},{row % 7},{row % 5}\n" for row in range(6000))
    )
    dataset = read_dataset(path, ColumnOptions(1, group="user"))
    assert (list(dataset.inputs), dataset.group.nunique()) == (["x"], 3000)


def test_new_rows_may_lack_date_and_group(read, read_new, caplog):
    dataset = read({"when": DAYS, "station": PATIENTS, "soil": ["loam", "clay"] * 18}, group="station")
    for text in ("note,a,soil\n007,,\n1.50,,\n", "note,a,soil,when,station\n007,,,,\n1.50,,,,\n"):
        new = read_new(text, dataset, copy=["NOTE"])
        assert new.inputs.shape == (2, 4)
        assert new.inputs.isna().all(axis=None)
        assert [kind.name for kind in new.inputs.dtypes] == [kind.name for kind in dataset.inputs.dtypes]
        assert (new.time, new.group, new.copied["note"].tolist()) == (None, None, ["007", "1.50"])
    assert "there is no column 'when', 'station'" in caplog.text


def test_import_loads_neither_numba_nor_sklearn():
    code = "import sys, lwrdg_cli.datasets; sys.exit(bool({'numba', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d-%H:%M:%S",
        "%Y-%m-%d_%H-%M-%S",
        "%d%b%Y:%H:%M:%S",
        "%a %b %d %H:%M:%S %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
    ],
)
def test_log_timestamps_parse(read, pattern):
    assert get_dates(read({"at": TIMESTAMPS.strftime(pattern)})) == TIMESTAMPS.tolist()


@pytest.mark.parametrize("start", ["1955", "1967", "1974", "1998", "2020"])
@pytest.mark.parametrize("pattern", ["%d-%b-%y", "%d.%m.%y", "%b-%y"])
def test_two_digit_years_stay_contiguous(read, start, pattern):
    months = pd.date_range(start, periods=ROWS, freq="MS")
    assert get_dates(read({"at": months.strftime(pattern)})) == months.tolist()


@pytest.mark.parametrize(
    "labels",
    [
        ["3.8.18", "3.9.18", "3.10.13"],
        ["10-10-10", "10-20-10"],
        [f"2.{minor}.1{minor}" for minor in range(1, 10)],
        ["1:10", "1:100"],
        ["1/13/2009", "2/14/2009", "3/1/2009 - 3/15/2009"],
        ["Jan 5 - Jan 12", "Jan 13 - Jan 19"],
    ],
    ids=str,
)
def test_labels_shaped_like_dates_are_nominal(read, labels):
    assert set(read({"x": np.resize(labels, ROWS)}).inputs["x"]) == set(labels)


def test_duration_beside_repeating_dates_is_not_joined(read):
    minutes = np.random.default_rng(0).integers(300, 600, ROWS)
    dataset = read({"day": DAYS, "sleep": [f"{value // 60}:{value % 60:02}" for value in minutes]})
    assert dataset.inputs["sleep"].tolist() == pytest.approx(minutes / 60)


def test_date_format_overrides_inference(read):
    columns = {"at": DAYS.strftime("%m%d%y")}
    for entry in ("%m%d%y", "at=%m%d%y"):
        assert get_dates(read(columns, date_format=[entry])) == DAYS.tolist()
    for entry in ("%d/%m", "dd/mm", "at=%Q", "at=%Y-%m"):
        with pytest.raises(UserError, match="--date-format"):
            read(columns, date_format=[entry])


@pytest.mark.parametrize("value", ["10.02.2020", "2020-02-10", 20200210, date(2020, 2, 10), "10 Feb 2020"])
def test_parse_dates_accepts_any_type(value):
    assert parse_dates(pd.Series([value, None]), DateFormat()).tolist() == [pd.Timestamp("2020-02-10"), None]


def test_parse_time_column_sorts_chronologically():
    assert parse_time_column(DAYS.strftime("%d/%m/%Y")).tolist() == DAYS.tolist()
    assert parse_time_column(["9", "10"]).tolist() == [9, 10]
    for values in (["01/02/2020", "03/04/2020"], ["spring", "summer"]):
        with pytest.raises(UserError, match="column 'time' holds"):
            parse_time_column(values)


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y:%m:%d %H:%M:%S",
        "%Y-%m-%dT%H-%M-%S",
        "%Y%m%d_%H%M%S",
        "%Y-%m-%d-%H.%M.%S.000000",
        "%d%b%y:%H:%M:%S",
        "%Y年%m月%d日 %H:%M",
        "%B %d, %Y at %I:%M %p",
    ],
)
def test_exported_timestamps_parse(read, pattern):
    assert get_dates(read({"at": TIMESTAMPS.strftime(pattern)})) == TIMESTAMPS.tolist()


@pytest.mark.parametrize(("frequency", "pattern"), [("Q", "%YQ%q"), ("Q", "Q%q %Y"), ("M", "%YM%m")])
def test_periods_parse_as_their_first_day(read, frequency, pattern):
    periods = pd.period_range("1990", periods=ROWS, freq=frequency)
    assert get_dates(read({"at": periods.strftime(pattern)})) == periods.to_timestamp().tolist()


def test_few_invalid_dates_are_missing_and_reported(read, caplog):
    assert read({"when": ["0000-00-00", *TIMESTAMPS[1:]]}).inputs["when"].isna().sum() == 1
    assert "no date in 1 cell ('0000-00-00')" in caplog.text


@pytest.mark.parametrize("labels", [["1988:1", "1988:2", "1989:1"], ["never", "always", "May 2020"]], ids=str)
def test_labels_with_years_are_nominal(read, labels):
    assert set(read({"x": np.resize(labels, ROWS)}).inputs["x"]) == set(labels)
