import numpy as np
import pytest

from programs import PROGRAMS
from support import check_function


@pytest.mark.parametrize("f", PROGRAMS)
def test_program(f):
    check_function(f, np.array(PROGRAMS[f]))
