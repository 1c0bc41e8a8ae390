"""Decides whether a caller may make a call. Nothing here does I/O.

A call passes two checks. `grants` decides whether the caller may use the tool at all. `calls` then
checks the arguments and the access classes.

Terms used in this package:

- entry: one item under a backend's `tools` in the configuration (a `ToolRule`). Its key may have a
  `*`, so several entries can match one tool. All of them apply.
- source: where an entry or a rule stands in the configuration, as in `backends.files.tools.read_*`.
- own name: a backend's name for its tool, without the prefix that clients may see.
- access class: read, write, operate or destructive.
- ceiling: the access classes that a grant, a token or a backend permits.
- case: a part of an entry that gives a call other classes if its arguments match.
"""
