"""Probes for a compiled gradient whose twin has noticed ties, while that gradient waits."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from flattape.config import current_settings
from flattape.eager.compiled import leaf_of_twin
from flattape.native.api.hand_over import Question
from flattape.native.runtime import random_states
from flattape.native.runtime.array_copies import put_back
from flattape.tape import ties, words
from flattape.tape.recording import Recording
from flattape.tape.storage import Field
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.leaves import Layout, LeafSpan, flatten, span_for, unflatten
from flattape.transforms.core.results import Linearization, read_result
from flattape.transforms.sweep import sweeps
from flattape.transforms.ties.reruns import Call, suspects_in
from flattape.transforms.ties.settling import heirs, settle
from flattape.transforms.ties.state import State


def probe_from_python(levels: list[Recording], integers: Sequence[int]) -> int:
    """Return 1 if the gradient had to be mended, and else 0, for compiled code to sweep as usual.

    Compiled code then finds the inputs' adjoints in place of their values.
    """
    if not current_settings().probe:
        return 0
    count = len(Question._fields)
    question = Question(*integers[:count])
    end = question.end
    recording = copy.copy(levels[0])  # a mended tape releases it, and the slot's must live on
    flat = Layout(None, [LeafSpan(0, end - FIRST_INPUT, (end - FIRST_INPUT,), True)])
    first = read_result(recording, flat, words.from_bits(question.result), False, True)
    recording.end()
    if not suspects_in(first):
        ties.remember_as_harmless(question.signature)
        return 0
    call, inputs = _call_of(recording, question, integers[count:])
    with random_states.as_copied(question.draws):
        before = State((), with_objects=False)
    before.restorers.append(partial(put_back, question.copies))
    linear, is_harmless, has_only_searches = settle(first._replace(inputs=inputs), call, before)
    if is_harmless:
        ties.remember_as_harmless(question.signature)
    elif has_only_searches and _shows_every_slope(first):
        ties.remember_as_harmless(question.with_options)
    if linear.recording is recording:
        return 0
    with linear:
        adjoints = sweeps.gradient(linear.recording, linear.recording.outer, int(linear.nodes[0]))
        levels[0].storage.values[:end] = adjoints[:end]
    return 1


@contextmanager
def passing_ties_to(levels: list[Recording]) -> Iterator[None]:
    """Have the ties of the blocks that a twin asks for count as that twin's."""
    token = heirs.set(levels)
    try:
        yield
    finally:
        heirs.reset(token)
    for level in levels:
        if found := level.margins.unweighed:
            level.margins.is_higher_order |= level is not levels[0]
            header = level.storage.header
            header[Field.SIGNATURE] = hash((header[Field.SIGNATURE], *(x[:3] for x in found))) | 1


def _shows_every_slope(linear: Linearization) -> bool:
    """Say whether no input and no entry of the gradient is 0, which could have hidden a search."""
    if linear.recording.outer is not None:
        return False
    point = linear.recording.storage.values[FIRST_INPUT:][: linear.inputs.size]
    return bool(point.all() and sweeps.pull_back(linear, None, np.ones(1)).all())


def _call_of(
    recording: Recording, question: Question, positions: Sequence[int]
) -> tuple[Call, Layout]:
    """Return the call that a gradient has recorded, and the layout of its inputs."""
    outer, spans = recording.outer, list[LeafSpan]()
    function, given = question.call(lambda leaf: leaf)
    # The twin's copies of the inputs hold handles, and may be freed before an error is.
    leaves, structure = flatten(tuple(given[i] for i in positions))
    leaves = [np.zeros_like(x) if type(x) is np.ndarray else 0.0 for x in leaves]
    for leaf in leaves:
        spans.append(span_for(spans[-1].stop if spans else 0, leaf))
    args = list(question.call(lambda leaf: leaf_of_twin(outer, leaf))[1] if outer else given)
    for position, template in zip(positions, unflatten(structure, leaves), strict=True):
        args[position] = template
    call = Call(function, tuple(args), Argnums(list(positions)), None, bool(question.has_aux))
    return call, Layout(structure, spans)
