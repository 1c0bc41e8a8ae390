"""Starting a backend's process with only the files, network and secrets that it needs.

`plan` works out what to start, and with `paths`, what it may access. `rules` turns that into
Landlock rules and a seccomp filter, through `kernel`, and into a root folder, through `root`, if
`host` finds that namespaces work. `launch` and `process` start the child, whose first program,
`confine`, applies them. `usage`, with `disk`, `measure` and `resources`, stops a child that takes
too much of the disk, the memory or the tasks.

docs/reference/sandbox.md is the operator's view.
"""
