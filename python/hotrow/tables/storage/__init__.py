"""Where rows live: the `Storage` protocol, plain arrays, and a cache over a store. Shards are in hotrow.distributed."""
