# mcp-server-git, on the repositories that lie in each identity's folder under /srv/repos.
# It needs Git 2.52 or later on the gateway's PATH, which is newer than that of many distributions.
tls: {cert: server/cert.pem, key: server/key.pem}
trust: {ca: [ca/ca.pem], crl: [ca/crl.pem]}
backends:
  git:
    command: [uvx, "mcp-server-git==2026.10.19"]
    cwd: "/srv/repos/{{cert:name}}"
    env:
      GIT_AUTHOR_NAME: "{{cert:name}}"
      GIT_COMMITTER_NAME: "{{cert:name}}"
      # Each person's own, for hooks and credential helpers; they give it with `mtlsgw login git`.
      # Remove this line if none needs one.
      GIT_TOKEN: "{{user-secret:git-token}}"
    sandbox:
      write: ["/srv/repos/{{cert:name}}"]
