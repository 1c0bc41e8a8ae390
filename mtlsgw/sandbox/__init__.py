"""Starting a backend's process with only the files, network and secrets that it needs."""
