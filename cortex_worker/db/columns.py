"""Column types for typed values, and the cipher for columns that contain user text."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from pydantic import TypeAdapter
from sqlalchemy import Text, TypeDecorator

from cortex_worker.base.errors import ConfigError

# No JSON text has this prefix, so plaintext and encrypted rows can share a table.
_FERNET_PREFIX = "gAAAA"


class Cipher:
    """Encrypts with the first key and decrypts with any. With no keys, stores plaintext."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        # Fernet uses URL-safe base64.
        keys = [key.replace("+", "-").replace("/", "_") for key in keys]
        try:
            self._fernet = MultiFernet([Fernet(key) for key in keys]) if keys else None
        except ValueError:
            raise ConfigError(
                "An encryption key is 32 random bytes in base64: openssl rand -base64 32"
            ) from None
        self._digest_keys = [hmac.digest(key.encode(), b"digests", "sha256") for key in keys]

    def compute_digests(self, text: str) -> list[str]:
        """Return one digest of `text` per key and an unkeyed one, to look up encrypted text.

        Write the first digest. Search for all of them, since any may have been written earlier.
        """
        return [
            hashlib.blake2b(text.encode(), digest_size=10, key=key).hexdigest()
            for key in (*self._digest_keys, b"")
        ]

    def encrypt(self, plaintext: bytes) -> str:
        return (self._fernet.encrypt(plaintext) if self._fernet else plaintext).decode()

    def decrypt(self, stored_text: str) -> str | bytes:
        if not stored_text.startswith(_FERNET_PREFIX):
            return stored_text
        try:
            if self._fernet:
                return self._fernet.decrypt(stored_text)
        except InvalidToken:
            pass
        raise ConfigError(
            "This session is encrypted with a key that this process does not have. "
            "Check `history.encryption_enabled` and the key's environment variable.",
            code="wrong_encryption_key",
        )


class Json(TypeDecorator[Any]):
    """A typed value stored as JSON text, which also escapes the NUL that PostgreSQL rejects."""

    impl = Text
    cache_ok = True

    def __init__(self, value_type: Any) -> None:
        super().__init__()
        self.value_type = value_type
        self.adapter: TypeAdapter[Any] = TypeAdapter(value_type)


class EncryptedJson(Json):
    """A `Json` column that is encrypted if a key is configured."""

    cache_ok = True
