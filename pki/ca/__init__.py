"""The parts of the offline CA. pki.authority puts them together.

A CA is a `folder` that holds a key and a `ledger`. Each command that signs is one `change`, in
which `issuing` and `revoking` update the ledger. The `signer` builds certificates and CRLs, and
`delivery` writes a holder's files.
"""
