# Playwright's server on Debian's chromium, with a browser profile in each identity's home.
# Chromium's own sandbox needs namespaces that it cannot have here; the gateway's takes its place.
tls: {cert: server/cert.pem, key: server/key.pem}
trust: {ca: [ca/ca.pem], crl: [ca/crl.pem]}
backends:
  browser:
    command:
      - npx
      - -y
      - "@playwright/mcp@0.0.88"
      - --headless
      - --no-sandbox
      - --executable-path=/usr/bin/chromium
      - "--user-data-dir={{home}}/profile"
    sandbox:
      unix_sockets: true  # Chromium makes one for itself. Needed only where namespaces are forbidden.
      # hosts: [default, wiki.internal]  # Pages reach only the public web, unless you add hosts.
