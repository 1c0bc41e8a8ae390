"""Stopping a child that would use up the disk, the tasks or the memory that all children share.

Nothing lasting is deleted. A child is stopped by one of four rules:

1. Its home and temporary files pass `sandbox.home_size`. No child starts in a home of that size.
2. The disk is about to fill, with bytes or with inodes, and its files' growth is the cause (see
   `disk`). Its identity then starts no child until half of that room is free again.
3. No process or thread can be started, and its identity has most of the children's.
4. It is past `sandbox.memory` or `sandbox.processes`, or it is the largest when all children
   together reach the gateway's share of memory. In a cgroup, the kernel sees to the memory (see
   `resources`).

`monitor` applies them: `space` has rules 1 and 2, `tasks` has rule 3, and `bounds` has rule 4. They
measure and stop children through `children`.
"""
