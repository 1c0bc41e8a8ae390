"""The gateway's client, on which the client commands are built. Runs on Linux, macOS and Windows.

From the top: `relay` is `mtlsgw connect`. `session` sends MCP requests, through `versions` and
`exchange`. `api` sends requests to the JSON API. Both use `pool`, which manages `http2`
connections.

One rule holds throughout: a request is sent again only if it is certain that it did not run.

MCP clients wait for `connect` to start, so slow libraries such as `cryptography` are imported only
inside the functions that need them.
"""
