"""Every reason for which the gateway refuses. Replies, audit, metrics and docs share one enum."""

import enum
from typing import Any, Self

REASON_KEY = "mtlsgw/reason"

# The gateway's own codes lie outside the range that JSON-RPC and MCP reserve.
IDENTITY_REFUSED = -31001
NOT_ALLOWED = -31002
NOT_NOW = -31003  # A model can act on these, so a tool call gets a result, not an error.
MESSAGE_REFUSED = -31004

# The codes that JSON-RPC and MCP define.
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
CAPABILITY_MISSING = -32021
VERSION_UNSUPPORTED = -32022


class Reason(enum.StrEnum):
    """Why a request was refused: a stable name, with its HTTP status and its JSON-RPC error code.

    A member that gives neither has 403 and `IDENTITY_REFUSED`.
    """

    status: int
    code: int

    def __new__(cls, value: str, status: int = 403, code: int = IDENTITY_REFUSED) -> Self:
        reason = str.__new__(cls, value)
        reason._value_, reason.status, reason.code = value, status, code
        return reason

    # The identity
    NO_CERTIFICATE = "no_certificate"
    HANDSHAKE_FAILED = "handshake_failed"
    UNKNOWN_CA = "unknown_ca"
    BAD_CERTIFICATE = "bad_certificate"
    WEAK_KEY = "weak_key"
    WRONG_USAGE = "wrong_usage"
    EXPIRED = "expired"
    NOT_YET_VALID = "not_yet_valid"
    NO_GRANT = "no_grant"
    MALFORMED_GRANT = "malformed_grant"
    WRONG_GATEWAY = "wrong_gateway"
    UNKNOWN_TAG = "unknown_tag"
    REVOKED = "revoked"
    CRL_STALE = "crl_stale"
    CRL_MISSING = "crl_missing"
    BLOCKED = "blocked"
    RESTORE_UNCONFIRMED = "restore_unconfirmed", 503
    ROLE_REQUIRED = "role_required"
    CANNOT_APPROVE = "cannot_approve"
    TOKEN_REQUIRED = "token_required", 401
    INVALID_TOKEN = "invalid_token", 401
    TOKEN_NOT_ACCEPTED = "token_not_accepted"
    INSUFFICIENT_SCOPE = "insufficient_scope"
    ISSUER_UNAVAILABLE = "issuer_unavailable", 503
    TOO_MANY_CONNECTIONS = "too_many_connections", 429

    # The tool, resource or prompt
    TOOL_NOT_ALLOWED = "tool_not_allowed", 200, NOT_ALLOWED
    ACCESS_NOT_ALLOWED = "access_not_allowed", 200, NOT_ALLOWED
    RESOURCE_NOT_ALLOWED = "resource_not_allowed", 200, INVALID_PARAMS
    PROMPT_NOT_ALLOWED = "prompt_not_allowed", 200, INVALID_PARAMS

    # What a model can act on
    INVALID_ARGUMENTS = "invalid_arguments", 200, NOT_NOW
    ARGUMENT_NOT_ALLOWED = "argument_not_allowed", 200, NOT_NOW
    FLOW_NOT_ALLOWED = "flow_not_allowed", 200, NOT_NOW
    APPROVAL_REQUIRED = "approval_required", 200, NOT_NOW
    APPROVAL_DENIED = "approval_denied", 200, NOT_NOW
    IDEMPOTENCY_CONFLICT = "idempotency_conflict", 200, NOT_NOW
    SIGNATURE_REQUIRED = "signature_required", 200, NOT_NOW
    BAD_SIGNATURE = "bad_signature", 200, NOT_NOW
    RATE_LIMITED = "rate_limited", 200, NOT_NOW
    OVERLOADED = "overloaded", 200, NOT_NOW
    ATTRIBUTE_UNUSABLE = "attribute_unusable", 200, NOT_NOW
    LOGIN_REQUIRED = "login_required", 200, NOT_NOW
    BACKEND_UNAVAILABLE = "backend_unavailable", 200, NOT_NOW
    OUTCOME_UNKNOWN = "outcome_unknown", 200, NOT_NOW
    REPLY_TOO_LARGE = "reply_too_large", 200, NOT_NOW
    REDACTION_FAILED = "redaction_failed", 200, NOT_NOW
    AUDIT_UNAVAILABLE = "audit_unavailable", 200, NOT_NOW
    STORE_UNAVAILABLE = "store_unavailable", 200, NOT_NOW

    # The message
    BAD_JSON = "bad_json", 400, PARSE_ERROR
    BAD_REQUEST = "bad_request", 400, INVALID_REQUEST
    BAD_PARAMS = "bad_params", 400, INVALID_PARAMS
    BAD_STATE = "bad_state", 200, INVALID_PARAMS
    HEADER_MISMATCH = "header_mismatch", 400, HEADER_MISMATCH
    CAPABILITY_MISSING = "capability_missing", 400, CAPABILITY_MISSING
    VERSION_UNSUPPORTED = "version_unsupported", 400, VERSION_UNSUPPORTED
    UNKNOWN_METHOD = "unknown_method", 404, METHOD_NOT_FOUND
    UNKNOWN_SESSION = "unknown_session", 404, MESSAGE_REFUSED
    ORIGIN_NOT_ALLOWED = "origin_not_allowed", 403, MESSAGE_REFUSED
    NOT_FOUND = "not_found", 404, MESSAGE_REFUSED
    CONFIRMATION_REQUIRED = "confirmation_required", 409, MESSAGE_REFUSED
    WRONG_HTTP_METHOD = "wrong_http_method", 405, MESSAGE_REFUSED
    WRONG_CONTENT_TYPE = "wrong_content_type", 415, MESSAGE_REFUSED
    TOO_LARGE = "too_large", 413, MESSAGE_REFUSED
    TOO_DEEP = "too_deep", 400, MESSAGE_REFUSED
    INTERNAL_ERROR = "internal_error", 500, INTERNAL_ERROR


class Refused(Exception):
    """The gateway refuses a request.

    `message` and `data` are sent to the caller. `detail` is only for the operator, so it may name
    rules, files and other callers.
    """

    def __init__(
        self,
        reason: Reason,
        message: str,
        *,
        detail: str | None = None,
        data: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.detail = detail
        self.data = data or {}

    def without_frames(self) -> Self:
        """Drop the traceback and the cause, which would keep a large request in memory."""
        self.__traceback__ = self.__context__ = None
        return self

    def as_error(self) -> dict[str, Any]:
        """The refusal as a JSON-RPC error object."""
        data = {"reason": self.reason.value, **self.data}
        return {"code": self.reason.code, "message": self.message, "data": data}

    def as_tool_result(self) -> dict[str, Any]:
        """The refusal as a failed tool result, which clients show to the model."""
        meta = {f"mtlsgw/{key}": value for key, value in self.data.items()}
        return {
            "content": [{"type": "text", "text": self.message}],
            "isError": True,
            "_meta": {REASON_KEY: self.reason.value, **meta},
        }
