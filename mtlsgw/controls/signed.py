"""Requiring the caller's signature on a call, and accepting each signature once."""

import time

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw import offload
from mtlsgw.controls.gate import AuthorizedCall, start_again
from mtlsgw.controls.records import lock_of
from mtlsgw.protocol.messages import SIGNATURE_KEY, Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import Proof, Signature, signature_matches
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

NONCES = "nonce"
SKEW_SECONDS = 300


async def require_signature(call: AuthorizedCall, store: Store) -> Json:
    """Refuse unless the call has a fresh, unused signature. Returns the proof for the audit log."""
    caller = call.caller
    chain, gateway = (caller.delegate or caller).chain, call.settings.name
    if not chain:
        message = f"{call.tool.name} takes only signed calls, and signing needs a certificate."
        raise Refused(Reason.SIGNATURE_REQUIRED, message)
    signature = _fresh_signature(call)
    digest = await offload.signed_digest(caller, signature.nonce, call.arguments)
    proof = Proof(
        **msgspec.structs.asdict(signature),
        gateway=gateway,
        tool=call.tool.name,
        digest=digest,
        certificates=[each.public_bytes(Encoding.DER) for each in chain[:-1]],
    )
    if not signature_matches(chain[0].public_key(), proof.statement, proof.value):
        message = "The signature is not your key's, or not for this gateway, tool and arguments."
        raise Refused(Reason.BAD_SIGNATURE, message, data={"signed": {"gateway": gateway}})
    # Keyed by the signer, so that a delegate cannot use one signature for several people.
    signer = (caller.delegate or caller).name
    key = call.encrypted.fingerprint(signer, signature.nonce)
    await store.transact(lambda t: _use_nonce(t, key, signature), lock=lock_of(signer))
    fields: Json = msgspec.to_builtins(proof)
    return fields


def _fresh_signature(call: AuthorizedCall) -> Signature:
    if (sent := call.state.request.meta.get(SIGNATURE_KEY)) is None:
        if call.state.previous and call.state.request.headers is None:
            # Told to sign, a legacy client's `connect` would send the whole call a second time.
            raise start_again("Since this call began, it has come to need a signature.")
        message = (
            f"{call.tool.name} takes only signed calls. `mtlsgw connect` and `mtlsgw call` sign"
            " them; call it through one of those."
        )
        data = {"signed": {"gateway": call.settings.name}}
        raise Refused(Reason.SIGNATURE_REQUIRED, message, data=data)
    try:
        signature = msgspec.convert(sent, Signature)
    except msgspec.ValidationError as error:
        raise Refused(Reason.BAD_SIGNATURE, f"The signature is malformed: {error}.") from None
    if (skew := abs(time.time() - signature.time)) > SKEW_SECONDS:
        message = f"The signature's time is {skew:.0f} seconds off; check this machine's clock."
        raise Refused(Reason.BAD_SIGNATURE, message)
    return signature


def _use_nonce(records: Transaction, key: str, signature: Signature) -> None:
    if records.get(NONCES, key):
        raise Refused(Reason.BAD_SIGNATURE, "This signature was used before; sign each call anew.")
    # For longer than the signature is good, in case one gateway's clock is behind another's.
    records.put(NONCES, key, 1, signature.time + 2 * SKEW_SECONDS)
