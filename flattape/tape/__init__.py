"""The tape: a Jacobian stored as flat arrays.

Per node: values, adjoints, first_edge (plus one closing entry). Per edge: expr_index, partial.
Node i owns the edges first_edge[i]:first_edge[i + 1]. Edge e says that the derivative of node i
with respect to node expr_index[e] is partial[e]. Node 0 is reserved and means "passive".

Every edge points to an earlier node, so one backward loop visits each node after all its users.
The tape holds no op codes and cannot be evaluated at new inputs. Matrix operations and custom
rules have results without edges, and a row in the segment table: see `segments`.

Start with `recording`.
"""
