import numpy as np
import pytest

import flattape as ft
from tests.support.checks import check_function, check_replays
from tests.support.programs import PROGRAMS, data_frame_regression


@pytest.mark.parametrize("f", PROGRAMS)
def test_program(f):
    check_function(f, np.array(PROGRAMS[f]))


@pytest.mark.parametrize("f", [f for f in PROGRAMS if f is not data_frame_regression])
def test_program_is_replayed(f):
    check_replays(ft.value_and_grad(f), (np.array(PROGRAMS[f]),))


def test_arithmetic_on_a_table_is_run_afresh():
    gradient, x = ft.grad(data_frame_regression), np.array(PROGRAMS[data_frame_regression])
    with pytest.warns(ft.ReplayWarning):
        assert (ft.jit(gradient)(x) == gradient(x)).all()
