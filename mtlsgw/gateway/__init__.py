"""The ASGI app, and the pipeline that every MCP request takes. Start at `app`, then `pipeline`."""
