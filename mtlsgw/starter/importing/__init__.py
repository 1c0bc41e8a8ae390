"""Importing the servers in an MCP client's file as draft backends. Start at `servers`."""
