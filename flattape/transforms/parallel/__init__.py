"""Defines `parallel_sum`. Some worker records and sweeps each shard, on a tape of its own.

Start with `api`, which puts the totals on the caller's tape. `shard_call` is the user's function as
one of a flat array, `tasks` are its derivatives, and `workers` add those up over the shards.
`turns` and `sharing` keep threads from racing; `shipping` and `remote` serve other processes.
"""
