"""Loads the modules that fill the tables of rules, and makes every link that points upwards.

A new module of rules is added to the imports here. Their order does not matter, since a table
refuses a second entry for a key.
"""

import flattape.eager.linalg.banded
import flattape.eager.linalg.cholesky
import flattape.eager.linalg.determinant
import flattape.eager.linalg.eigh
import flattape.eager.linalg.exponential
import flattape.eager.linalg.least_squares
import flattape.eager.linalg.lu
import flattape.eager.linalg.norm
import flattape.eager.linalg.qr
import flattape.eager.linalg.solve
import flattape.eager.linalg.svd
import flattape.eager.rules.composites
import flattape.eager.rules.einsum
import flattape.eager.rules.elementwise
import flattape.eager.rules.interpolation
import flattape.eager.rules.moves
import flattape.eager.rules.no_derivative
import flattape.eager.rules.products
import flattape.eager.rules.reductions
import flattape.eager.rules.scatter
import flattape.eager.rules.ufunc_methods
import flattape.eager.special.distributions
import flattape.eager.special.softmax
import flattape.eager.special.special
import flattape.lifting.hooks.attributes
import flattape.lifting.hooks.items
import flattape.lifting.hooks.operators
import flattape.lifting.hooks.printing
import flattape.lifting.substitutes.conversions
import flattape.lifting.substitutes.fallback
import flattape.lifting.substitutes.for_array_methods
import flattape.lifting.substitutes.for_builtins
import flattape.lifting.substitutes.for_containers
import flattape.lifting.substitutes.for_iterables
import flattape.lifting.substitutes.for_math
import flattape.lifting.substitutes.for_methods
import flattape.lifting.substitutes.for_numba
import flattape.lifting.substitutes.for_numpy
import flattape.lifting.substitutes.for_pandas
import flattape.lifting.substitutes.for_random
import flattape.lifting.substitutes.for_sparse
import flattape.lifting.substitutes.for_vectorize
import flattape.lifting.substitutes.special_points
import flattape.replay.capture.substitutes.for_builtins
import flattape.replay.capture.substitutes.for_copy
import flattape.replay.capture.substitutes.for_math
import flattape.replay.capture.substitutes.for_numpy
import flattape.replay.rules.indexing
import flattape.replay.rules.moves
import flattape.replay.rules.products
import flattape.replay.rules.reductions
import flattape.replay.rules.ufuncs
import flattape.replay.rules.watched
import flattape.stats.compiled
import flattape.transforms.symbolic.table
from flattape.eager.compiled import call_compiled
from flattape.eager.compiled_blocks import record_block
from flattape.eager.values.array import Array
from flattape.eager.values.borrowed import check_other_threads
from flattape.eager.values.labelled import Labelled, unlabelled
from flattape.eager.values.operands import array_behind, symbol_types
from flattape.eager.values.var import usual_operands
from flattape.lifting.bytecode import jit_rewrite
from flattape.lifting.hooks.calls import BY_TYPE, callee
from flattape.lifting.substitutes.for_threads import check_new_loan
from flattape.native.api.hand_over import provide_margins
from flattape.native.api.slot_sweeps import PLAIN_SWEEP, provide_plain_sweep
from flattape.native.calls import intercept
from flattape.native.calls.call import first_class_twin
from flattape.native.llvm import faults, machine
from flattape.native.llvm.markers import MARGINS
from flattape.native.runtime.draw_slopes import SLOPE, provide_slope
from flattape.native.runtime.requests import Request, handlers
from flattape.replay.rules import opaque
from flattape.replay.rules.dispatch import dispatch
from flattape.replay.symbols import symbol
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.tensor import Tensor
from flattape.tape.compiled_ties import line_named
from flattape.transforms.checkpoints.api import record_loop
from flattape.transforms.core import linearize
from flattape.transforms.derivatives import vjp
from flattape.transforms.gradient import sweep_from_python
from flattape.transforms.ties.for_compiled import probe_from_python
from flattape.transforms.ties.settling import pass_on_ties
from flattape.transforms.transformed import Transformed

# What compiled code asks of Python.
handlers[Request.BLOCK] = record_block
handlers[Request.SWEEP] = sweep_from_python
handlers[Request.TWIN] = first_class_twin
handlers[Request.LOOP] = record_loop
handlers[Request.PROBE] = probe_from_python
machine.providers[PLAIN_SWEEP] = provide_plain_sweep
machine.providers[MARGINS] = provide_margins
machine.providers[SLOPE] = provide_slope

intercept.call_compiled.connect(call_compiled)
symbol.dispatch.connect(dispatch)
line_named.connect(faults.meanings.get)
opaque.vjp.connect(vjp)
linearize.pass_on_ties.connect(pass_on_ties)
check_other_threads.connect(check_new_loan)

# Types that lower layers must recognise, and cannot import.
usual_operands.add(Array)
array_behind[Labelled] = unlabelled
symbol_types.update((Scalar, Tensor))
symbol.OPERANDS.update((Scalar, Tensor))
jit_rewrite.admit(Scalar, Tensor)
BY_TYPE[Transformed] = lambda function, args: callee(function.func, *args)
