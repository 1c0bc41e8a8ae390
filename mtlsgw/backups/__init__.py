"""`mtlsgw backup` and `mtlsgw restore`: the archive, its checks, and what is carried over."""
