"""Does the work of an instruction that has met a traced value or a borrowed array.

Start with `calls`, which chooses what lifted code calls, then `views`.
"""
