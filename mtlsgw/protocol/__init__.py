"""MCP messages, their translation between protocol versions, refusals and sealed values. No I/O.

The gateway speaks two families of protocol versions, both to clients and to backends:

- legacy (up to 2025-11-25): a session begins with `initialize`, and a server may send its own
  requests to the client during a call.
- modern (2026-07-28): there is no session. Each request carries its version and capabilities in
  `_meta`. A server that needs input returns an `input_required` result, and the client repeats the
  call with the answers.

Inside the gateway there is one form, `Request` and `Reply`, which follows the modern version.
"""
