"""Who a caller is, and whether the gateway still accepts them.

`certificates` and `oauth` verify a credential once, and produce a `Caller`. `trust` then checks
that Caller on every request against the clock, the `crls` and the `blocks`.
"""
