"""The requests in a job's input, kept on disk so that each reply can be read beside its own."""

import os
import tempfile

import msgspec

from pytest_batchgpu.routes.exchange import Body

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder(Body).decode
_SIZE_BITS = 32


class Requests:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, int] = {}
        """Each one's offset and size, in one number so that a million fit in memory."""
        self._end = 0

    def add(self, id_: str, body: Body) -> None:
        size = self._file.write(_encode(body))
        self._places[id_] = self._end << _SIZE_BITS | size
        self._end += size

    def get(self, id_: str) -> Body:
        """Return a record's request. It is empty, and so asks for nothing, if it is not known."""
        if (place := self._places.get(id_)) is None:
            return {}
        self._file.flush()
        offset, size = divmod(place, 2**_SIZE_BITS)
        return _decode(os.pread(self._file.fileno(), size, offset))

    def close(self) -> None:
        self._file.close()
