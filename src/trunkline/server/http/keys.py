"""Which tenant an API key belongs to."""

import hashlib

from fastapi import HTTPException

from trunkline.settings import Settings


class ApiKeys:
    def __init__(self, settings: Settings) -> None:
        self._tenants = {_digest(key, "utf-8"): tenant for key, tenant in settings.tenant_by_key().items()}

    def find_tenant(self, *keys: str | None) -> str:
        if not self._tenants:
            return ""
        for key in keys:
            if key and (tenant := self._tenants.get(_digest(key, "latin-1"))):  # the header's own bytes
                return tenant
        problem = "the API key is not valid" if any(keys) else "an API key is required"
        advice = "send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HTTPException(401, f"{problem}: {advice}", {"WWW-Authenticate": "Bearer"})


def _digest(key: str, encoding: str) -> bytes:
    # Keys are looked up by their hash, so that the time that a look-up takes says nothing about them.
    return hashlib.sha256(key.strip().encode(encoding)).digest()
