"""`parallel_sum`. Each shard is recorded and swept on a tape of its own, by some worker.

`shard_call` is the user's function as one of a flat array, `tasks` are its derivatives, `workers`
add those up over the shards, and `api` puts the totals on the caller's tape.
"""
