"""The files of a folder, or of a zip of one."""

import zipfile
import zlib
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import BadSampleError, walk_files

_MAX_UNPACKED = 2**30  # Bytes of one member.


class FileTree:
    """Hidden files are not in it. It may be read from many threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._zip = zipfile.ZipFile(path) if path.is_file() else None
        except zipfile.BadZipFile, NotImplementedError, ValueError:
            raise UserError(f"{path} is not a whole zip file. Fetch it again.") from None

    def names(self) -> list[str]:
        if not self._zip:
            return list(walk_files(self.path))
        files = {one.filename for one in self._zip.infolist() if not one.is_dir()}
        return sorted(one for one in files if "/." not in f"/{one}" and "__MACOSX/" not in one)

    def read(self, name: str) -> bytes:
        try:
            if not self._zip:
                return (self.path / name).read_bytes()
            if self._zip.getinfo(name).file_size > _MAX_UNPACKED:
                raise BadSampleError("over 1 GB when unpacked")
            return self._zip.read(name)
        except OSError as error:
            raise BadSampleError(str(error.strerror or "damaged").lower()) from None
        except zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, EOFError:
            raise BadSampleError("damaged or encrypted in its zip") from None
