"""The audit log: a hash-chained, signed record of every decision and result.

Start with `format`, which describes the chain. `records` says what goes into each record. The
gateway writes through `writer` and `appender`. `reader`, `query` and `verify` read the log back. In
a fleet, `shipping` copies it to the shared database, and `fleet` reads it there.
"""
