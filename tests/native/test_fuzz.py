"""A short run of the fuzzer in fuzzing.py, which prints any program that fails."""

from collections import Counter
from itertools import count, islice

import pytest

from flattape.native.llvm import markers
from tests.support import fuzzing


@pytest.mark.slow
def test_random_programs_agree():
    counts = fuzzing.run(range(3))
    assert counts["failed"] == 0
    assert counts["skipped"] <= 0.05 * counts["inputs"]
    assert counts["informative"] >= 0.7 * counts["inputs"]


def test_comparisons_that_the_optimiser_can_see_are_caught(monkeypatch, tmp_path):
    monkeypatch.setenv("FLATTAPE_CACHE_DIR", str(tmp_path))  # no later run may load these twins
    monkeypatch.setattr(markers, "hide", lambda text, *_: markers._STATEMENT.sub("", text))
    sources = (fuzzing.generate(seed, size=1, library=False) for seed in count())
    suspects = islice((source for source in sources if "if t == 1.0" in source), 5)
    faults = (fuzzing.check(source, fuzzing.inputs(0), Counter()) for source in suspects)
    assert any(fault and fault.startswith("gradient") for fault in faults)
