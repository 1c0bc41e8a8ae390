# The configuration of an mtlsgw gateway. Relative paths start at this file.
# `mtlsgw check` tries it out, and SIGHUP makes a running gateway read it again.
# Who may call what is not here: each certificate says so (see `mtlsgw-ca issue --help`).
# Lines that start with "# " explain; remove the # from the others to use them.

# MCP is served at https://HOST:PORT/mcp. 0.0.0.0:8443 lets other machines in.
listen: 127.0.0.1:8443

# Certificates issued with `--gateway prod` work only at gateways of that name.
#name: prod

# Plain HTTP with no identities in it: /healthz, /readyz and /metrics.
#monitor: 127.0.0.1:9464

# Web pages that may call the gateway. Requests from any other page are refused.
#origins: [https://chat.example.com]

# The gateway's own certificate, from `mtlsgw-ca issue-server HOST`.
tls:
  cert: server/cert.pem
  key: server/key.pem

# Whose certificates count. The gateway never needs the CA's key, so keep that elsewhere.
# A new CRL holds from the next request on; a stale or missing one refuses everyone.
trust:
  ca: [ca/ca.pem]
  crl: [ca/crl.pem]

# The audit log (audit/audit.jsonl), secrets, keys and the backends' homes.
state_dir: state

# Some of the limits, with their defaults. The rate and the calls in flight are per identity.
#limits:
#  rate: 100/s
#  in_flight: 256
#  request_size: 8MiB
#  call: 5m
#  idle_child: 30m

# Audit records are kept forever unless this says otherwise.
#audit:
#  keep: 365d

# The stdio MCP servers. Each identity gets its own process, started on its first call.
# A process is sandboxed: it reads only its program and the paths it is given, and writes its home.
#   {{cert:name}}         the caller's name, or another attribute of its certificate
#   {{home}}              the process's own folder
#   {{secret:NAME}}       from `mtlsgw secrets set NAME` and `mtlsgw secrets grant NAME BACKEND`
#   {{user-secret:NAME}}  the caller's own, from `mtlsgw login BACKEND`
backends:

#  time:
#    command: [uvx, mcp-server-time]
#    shared: true                    # One process for everyone.

#  files:
#    command: [npx, -y, "@modelcontextprotocol/server-filesystem", "/srv/docs/{{cert:name}}"]
#    prefix: files_                  # Clients see files_read_file.
#    tags: [storage]                 # `mtlsgw-ca issue NAME --tags storage` grants these tools.
#    timeout: 1m
#    sandbox:
#      write: ["/srv/docs/{{cert:name}}"]
#    tools:                          # By the backend's own names. All that match apply.
#      "read_*": {access: read}
#      write_file:
#        access: write
#        arguments:
#          path: {under: "/srv/docs/{{cert:name}}/drafts"}
#      edit_file:                    # Rule every tool that can do the same thing.
#        access: write
#        arguments:
#          path: {under: "/srv/docs/{{cert:name}}/drafts"}
#      move_file: {disabled: true}
#      create_directory: {disabled: true}

#  memory:
#    command: [npx, -y, "@modelcontextprotocol/server-memory"]
#    env:
#      MEMORY_FILE_PATH: "{{home}}/memory.jsonl"
