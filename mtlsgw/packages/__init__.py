"""Installing the package that an `npx` or `uvx` command names, once, and keeping its version.

`spec` recognises such a command. `installer` runs npm or uv in the sandbox, with the settings that
`registry` gathers. `pins` records the resolved versions in the store. `launcher` starts children
from the installation, after `home_copy` has given each home its copy of the top package.
docs/how-to/packages.md is the operator's view.
"""
