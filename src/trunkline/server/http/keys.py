"""Maps a request's API key to its tenant."""

import hashlib
from collections.abc import Mapping

from fastapi import HTTPException
from fastapi.security.utils import get_authorization_scheme_param

from trunkline.settings import Settings


class ApiKeys:
    def __init__(self, settings: Settings) -> None:
        self._tenants = {_digest(key, "utf-8"): tenant for key, tenant in settings.tenant_by_key().items()}

    def find_tenant(self, headers: Mapping[str, str]) -> str:
        if not self._tenants:
            return ""
        scheme, token = get_authorization_scheme_param(headers.get("authorization"))
        keys = (token if scheme.lower() == "bearer" else None, headers.get("x-api-key"))
        for key in keys:
            if key and (tenant := self._tenants.get(_digest(key, "latin-1"))):  # the header's own bytes
                return tenant
        problem = "the API key is not valid" if any(keys) else "an API key is required"
        advice = "send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HTTPException(401, f"{problem}: {advice}", {"WWW-Authenticate": "Bearer"})


def _digest(key: str, encoding: str) -> bytes:
    # Keys are looked up by their hash, so that the time that a look-up takes says nothing about them.
    return hashlib.sha256(key.strip().encode(encoding)).digest()
