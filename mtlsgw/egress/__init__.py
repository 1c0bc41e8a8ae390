"""A child's network: the hosts that it may reach, and the relay that takes it there.

A child has a network namespace with no way out. `inside` makes every address local to it, and
opens sockets there for DNS and for each allowed port. `network` hands them to one `relay` process,
which answers the child's lookups (`names`, `dns`) and connects on its behalf (`upstream`) wherever
its `policy` allows. So nothing depends on the child's cooperation, and a fault closes the network.

`named` finds the hosts in a backend's settings, `host` asks this host about its own network,
`proxies` and `plain_http` use the gateway's proxy, and `denials` keeps what was refused.
docs/reference/network.md is the operator's view.
"""
