"""The checks that need the store: signatures, idempotency, approvals, flows and rates.

They are step 4 of the pipeline, and apply only to calls that policy has already allowed.
`service.Controls` is the entry point, and `gate` holds the state machine.
"""
