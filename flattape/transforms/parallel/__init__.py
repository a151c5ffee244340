"""`parallel_sum`. Each shard is recorded and swept on a tape of its own, by some worker.

Start with `api`, which puts the totals on the caller's tape. `shard_call` is the user's function as
one of a flat array, `tasks` are its derivatives, and `workers` add those up over the shards.
"""
