"""A stdio MCP server that serves a REST API as tools, from a YAML "bridge file".

In the gateway, `load` checks the file against `model`, and `backend` turns it into an ordinary
backend. In the child process, `server` handles each call with `requests` and `responses`.
"""
