"""Running the backends, and talking to them.

From the top: the `Supervisor` has a `Pool` for each backend. A pool has a `Slot` for each identity.
A slot holds one `BackendSession` after another. A session speaks JSON-RPC through an `RpcClient`,
which sends and receives bytes through a `BackendConnection`.
"""
