from datetime import timedelta

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runtime import format_size, parse_duration, parse_size


@pytest.mark.parametrize("text", ["32GB", "32 gb", " 32G", "32GiB", "32768MB", 32 << 30, 32.0 * 2**30])
def test_parse_size_accepts_numbers_and_units(text):
    assert parse_size(text) == 32 << 30
    assert format_size(parse_size(text)) == "32 GB"


@pytest.mark.parametrize("text", ["1.5h", "1h 30m", "90 min", "5400", 5400, timedelta(minutes=90)])
def test_parse_duration_accepts_numbers_and_units(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize(
    "bad",
    ["", "lots", "1,5GB", "-1", "1:30", -1, True, None, float("nan"), 10**400],
    ids=lambda bad: repr(bad)[:9],
)
def test_invalid_value_error_names_the_parameter(parse, bad):
    with pytest.raises(ValueError, match=r"limit=.* Give"):
        parse(bad, "limit")


@given(st.text("0123456789.e+- GBhms") | st.text() | st.integers() | st.floats() | st.timedeltas())
@example("1" * 10**6)
@example("1e999GB")
def test_any_value_is_parsed_or_raises_value_error(value):
    for parse in (parse_size, parse_duration):
        try:
            assert parse(value) >= 0
        except ValueError as error:
            assert "Give" in str(error) and len(str(error)) < 250
