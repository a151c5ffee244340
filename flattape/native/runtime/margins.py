"""Decides, in machine code, which of the events that a twin reports are ties, and counts them.

A *margin* is the difference of a comparison's operands. A site's first margins are all logged.
After those it reports only small ones, each of which starts a short log afresh.
"""

from math import inf

from numba import njit
from numba.core.types import CPointer

from flattape.tape.compiled_ties import EPOCH, FIRST_ROW, ROWS, WIDTH, Column
from flattape.tape.storage import Field
from flattape.tape.ties import LOGGED, NEAR, WIDEST, TieType
from flattape_kernels.cpu.pointers import floats, integers

# An event's `detail` is its `TieType`, these flags, and its bound's position times `BOUND_AT`.
FIRST_ACTIVE, SECOND_ACTIVE, IS_LOGGED, MAY_SEARCH, IN_DERIVATIVE, BOUND_AT = (
    8 << i for i in range(6)
)

_TIES, _SIGNATURE, _NOTICED = int(Field.TIES), int(Field.SIGNATURE), int(Field.NOTICED)
_EPOCH, _SITE, _LINE, _EVENTS, _LENGTH, _LEFT, _ROUNDS, _SETTLED, _CONVERGED, _NUMBERS = range(10)
_LARGEST, _LAST, _SIZE, _TOLERANCE, _DISTANCES, _MARGINS = map(int, list(Column)[10:])
_CHOICE, _BRANCH = int(TieType.CHOICE), int(TieType.BRANCH)
_WITHIN, _SEARCH = int(TieType.TOLERANCE), int(TieType.SEARCH)
_STEADY = 24  # margins, after which a log that shows no descent ends
_RELOGGED, _MOST_ROUNDS = 16, 12  # the length of each later log, and their number
_SMALL = 1e-4  # beside a site's largest margin: what starts its log afresh the first time

_compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_compiled
def _row_of(header: CPointer, site: int, line: int) -> int:
    """Return the address of a site's row, starting one if need be. In a full table, sites share."""
    table = integers(header[_TIES])
    if not header[_NOTICED]:
        header[_NOTICED] = 1
        table[EPOCH] += 1
    address = 0
    for step in range(8):
        address = header[_TIES] + 8 * (FIRST_ROW + ((site + step) & (ROWS - 1)) * WIDTH)
        row = integers(address)
        if row[_EPOCH] != table[EPOCH]:
            for column in range(_MARGINS):
                row[column] = 0
            row[_EPOCH], row[_SITE], row[_LINE], row[_LEFT] = table[EPOCH], site, line, LOGGED
        if row[_SITE] == site:
            break
    return address


@_compiled
def _count(header: CPointer, address: int, tie_type: int, distance: float) -> None:
    """Add a tie to a row and to the signature, which tells large numbers apart only roughly."""
    row, numbers = integers(address), floats(address)
    row[_NUMBERS + tie_type] += 1
    if distance > numbers[_DISTANCES + tie_type]:
        numbers[_DISTANCES + tie_type] = distance
    number = row[_NUMBERS + tie_type]
    if number < 8 * (number & -number):  # it has at most three significant bits
        header[_SIGNATURE] += row[_SITE] * (2 * tie_type * (row[_SITE] >> 20) + 1) | 1


@_compiled
def _widest(log: CPointer, start: int, stop: int, side: float) -> float:
    """Return the size of the widest of these margins on one side, or on either if `side` is 0."""
    widest = 0.0
    for i in range(start, stop):
        size = log[i] * side if side else abs(log[i])
        widest = size if size > widest else widest
    return widest


@_compiled
def _closes_in(log: CPointer, stop: int, largest: float, is_late: bool) -> bool:
    """Say whether the log ends in margins of both signs that shrink in order, or are all small."""
    for width in (3, 8, 20):
        start = stop - 3 * width
        if start >= 0:
            first = _widest(log, start, start + width, 0.0)
            second = _widest(log, start + width, stop - width, 0.0)
            third = _widest(log, stop - width, stop, 0.0)
            shrinks = first >= 3 * second >= 9 * third > 0 and first >= 16 * third
            # A short search in a table must not borrow its start from the end of the one before.
            if shrinks and (start < 2 or abs(log[start]) > 2 * third):
                turns = 0  # a test of convergence has just one, at its end
                for i in range(start + 1, stop):
                    turns += (log[i] > 0) != (log[i - 1] > 0)
                return turns > 1
    if not is_late or stop != _RELOGGED:
        return False
    above, below = _widest(log, stop // 2, stop, 1.0), _widest(log, stop // 2, stop, -1.0)
    return 0 < above < _SMALL * largest > below > 0


@_compiled
def _is_early_exit(address: int, tolerance: float) -> bool:
    """Say whether a value has come within a tolerance without an orderly descent."""
    row, numbers = integers(address), floats(address)
    before, largest = numbers[_LAST], numbers[_LARGEST]
    if row[_EVENTS] <= 2 or (row[_LEFT] and row[_SETTLED] == row[_EVENTS] - 1):
        return True
    if not row[_LEFT] and row[_CONVERGED]:  # the descent went unseen
        return False
    is_quadratic = before <= 1e-2 * largest and before * before <= 1e3 * tolerance * largest
    return not (is_quadratic or before <= 10 * tolerance)


@_compiled
def _watch_tolerance(
    header: CPointer, address: int, value: float, other: float, is_fixed: bool
) -> bool:
    """Take in the sizes of an active value and of what it is compared with.

    Say whether that is a tolerance, and the value lies within it.
    """
    row, numbers = integers(address), floats(address)
    is_within = value < (other if is_fixed else 0.1 * other)
    if not (0 < other <= WIDEST and (is_within or is_fixed)):
        return False
    numbers[_TOLERANCE] = other
    if is_within:
        if _is_early_exit(address, other):
            _count(header, address, _WITHIN, other)
        else:
            row[_CONVERGED] = 1
        row[_SETTLED] = row[_EVENTS]
    return is_within


@_compiled
def _log(header: CPointer, address: int, margin: float, may_search: bool) -> None:
    """Add a finite margin to a site's log, and count a search if that shows one."""
    row, numbers, log = integers(address), floats(address), floats(address + 8 * _MARGINS)
    size, length = abs(margin), row[_LENGTH] + 1
    log[length - 1], row[_LENGTH] = margin, length
    largest = numbers[_LARGEST] = size if size > numbers[_LARGEST] else numbers[_LARGEST]
    if may_search and 0 < size < 1e-2 * largest:
        if not row[_NUMBERS + _SEARCH]:
            if _closes_in(log, length, largest, row[_ROUNDS] > 0):
                _count(header, address, _SEARCH, size / largest)
        elif size < numbers[_DISTANCES + _SEARCH] * largest:
            numbers[_DISTANCES + _SEARCH] = size / largest
    if length == _STEADY and _widest(log, length - 8, length, 0.0) > 0.3 * largest:
        row[_LEFT] = 0


@_compiled
def notice(header_address: int, site: int, line: int, detail: int, a: float, b: float) -> None:
    """Take in one event: a tie, or else a logged comparison of `a` with `b`."""
    header = integers(header_address)
    address = _row_of(header, site, line)
    header[_NOTICED] |= detail & IN_DERIVATIVE
    row, numbers, margin = integers(address), floats(address), abs(a - b)
    lesser, greater = (abs(a), abs(b)) if abs(a) < abs(b) else (abs(b), abs(a))
    is_tie = margin <= NEAR * greater < inf
    if is_tie:
        _count(header, address, detail & (FIRST_ACTIVE - 1), margin / greater if margin else 0.0)
    if not detail & IS_LOGGED:
        return
    row[_EVENTS] += 1
    is_fixed = not (detail & FIRST_ACTIVE and detail & SECOND_ACTIVE)
    is_second = detail & SECOND_ACTIVE if is_fixed else abs(b) < abs(a)
    value, other = (abs(b), abs(a)) if is_second else (abs(a), abs(b))
    is_within = _watch_tolerance(header, address, value, other, is_fixed)
    if not (row[_LEFT] or is_tie or is_within) and margin <= _SMALL * numbers[_LARGEST]:
        row[_ROUNDS] += 1
        if row[_ROUNDS] <= _MOST_ROUNDS:
            row[_LEFT], row[_LENGTH] = _RELOGGED, 0
    if row[_LEFT]:
        row[_LEFT] -= 1
        if margin < inf:
            numbers[_SIZE] = lesser if lesser > numbers[_SIZE] else numbers[_SIZE]
            _log(header, address, a - b, detail & MAY_SEARCH != 0)
    numbers[_LAST], watches, bound = margin, row[_NUMBERS + _WITHIN] < LOGGED, inf
    if is_within and watches and not row[_LEFT]:  # a warm start would follow straight on
        row[_LEFT], row[_LENGTH] = 1, 0
    if not row[_LEFT]:
        bound = 11 * numbers[_TOLERANCE] if watches else 0.0
        if row[_ROUNDS] < _MOST_ROUNDS:
            bound += _SMALL * numbers[_LARGEST] / (1 << 3 * row[_ROUNDS])
        if row[_ROUNDS] < 100 * _MOST_ROUNDS:  # or the tail of a decay would all be reported
            bound += NEAR * numbers[_SIZE]
    floats(header[_TIES])[detail // BOUND_AT] = bound
