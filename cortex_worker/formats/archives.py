"""Limits the decompressed size of Office files, which are zip archives and may be zip bombs."""

import io
import zipfile

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.models.batches import MAX_BATCH_BYTES

MAX_UNPACKED_BYTES = 4 * MAX_BATCH_BYTES
# Real documents have a compression ratio of about 10.
MAX_COMPRESSION_RATIO, RATIO_EXEMPT_BYTES = 100, 16 * 2**20


def open_checked_archive(content: bytes) -> io.BytesIO:
    file = io.BytesIO(content)
    unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise InvalidRequest(f"the file unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes")
    if unpacked_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * len(content)):
        raise InvalidRequest(
            f"the file unpacks to over the limit of {MAX_COMPRESSION_RATIO} times its size"
        )
    return file
