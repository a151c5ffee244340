"""Guards what a traced function reads from outside itself, and holds back what it writes.

Start with `outside`, which chooses the guard for each argument, global and attribute. `reads` has
the guards themselves, which each replay tests. `writes` finds what the function has changed.
"""
