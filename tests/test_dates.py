"""Columns of dates, as people and spreadsheets write them."""

import datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fas_monai.core.errors import InputError, Problems
from fas_monai.tables.dates import holds_dates, read_dates

FORMS = ["%Y-%m-%d", "%Y%m%d", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d.%m.%Y", "%d-%b-%y"]
FORMS += ["%d %B %Y", "%B %d, %Y", "%d%b%Y", "%m/%d/%y", "%d/%m/%y", "%y/%m/%d"]
DAYS = st.lists(st.dates(datetime.date(2000, 1, 1), datetime.date(2040, 1, 1)), min_size=1, max_size=4)


def read(cells):
    problems = Problems("d.csv")
    dates = read_dates(pd.Series(cells, name="date"), problems)
    problems.raise_any()
    return list(dates.dt.date)


@pytest.mark.parametrize("form", FORMS)
def test_one_telling_row_settles_the_order_of_all(form):
    days = [datetime.date(2024, 2, 1), datetime.date(2033, 1, 31)]
    assert read([day.strftime(form) for day in days]) == days


@given(DAYS, st.sampled_from(FORMS))
def test_dates_are_read_rightly_or_refused_as_ambiguous(days, form):
    try:
        assert read([day.strftime(form) for day in days]) == days
    except InputError as error:
        assert "could be" in str(error) and "%b" not in form.lower() and not form.startswith("%Y")


@pytest.mark.parametrize("odd", ["2/13/2024", "2024-12-01 00:00:00", "45303", "31/02/2024", "soon"])
def test_a_cell_in_another_order_is_refused(odd):
    with pytest.raises(InputError, match=f"row 2: date is '{odd}', not a date"):
        read(["13/02/2024", "14/02/2024", odd])


def test_numbers_and_words_are_no_dates():
    assert not any(holds_dates(pd.Series(cells)) for cells in (["54", "61"], ["202411", "7.5"], ["May", ""], [""]))
