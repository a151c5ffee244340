"""Refuses the ties that may mislead on a `Tape`, which has no function to run again."""

from collections.abc import Sequence

import numpy as np

from flattape.errors import TieError, describe
from flattape.tape.margins import Column
from flattape.tape.recording import Recording
from flattape.tape.ties import TieType
from flattape.transforms.ties.motion import Motion
from flattape.transforms.ties.settling import AS_RUN
from flattape.transforms.ties.weighing import suspects_of


def check_path(recording: Recording, spans: Sequence[range], output: int) -> None:
    """Raise if a tie may have spoilt the adjoints of `output`. The `spans` are the inputs."""
    if not (recording.settings.probe and spans and recording.has_ties()):
        return
    inputs = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    adjoints = recording.storage.adjoints[: recording.n_nodes]
    if not len(inputs) or not np.isfinite(adjoints[inputs]).all():
        return
    notes = recording.margins.table()
    is_bound, left = notes[:, Column.TYPE] == TieType.BOUND, notes[:, Column.LEFT].astype(int)
    # A test of the output, or of what follows it, has come too late to matter.
    is_early = np.maximum(left, notes[:, Column.RIGHT]) < output
    is_kept = is_early | (output in inputs) | (not output)
    if is_bound.any():
        # A norm at 0 has no slope under its root, and is a true kink.
        motion = Motion(recording, inputs, recording.n_nodes - 1)
        is_kept &= ~is_bound | ((motion.slopes[left] != 0) & motion.behind_poles()[output])
    kept = adjoints.copy()
    suspects = suspects_of(recording, inputs, np.array([output]), notes[is_kept])
    adjoints[:] = kept
    for suspect in suspects:
        # After a search, a Newton step gives each input a slope.
        is_polished = suspect.type is TieType.SEARCH and kept[inputs].all()
        if suspect.type is not TieType.TEXT and not is_polished:
            cause = "An input lies on the edge of a branch, where the path taken may mislead."
            fix = f"Use a transform such as grad, which can run the code again nearby.\n{AS_RUN}"
            raise TieError(describe(cause, fix, suspect.line))
