"""Locates the voxel data in a volume file, and verifies its length and checksum. ITK verifies neither."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import SimpleITK as sitk
from zlib_ng import gzip_ng, zlib_ng

from nnunet_mlm.errors import InputError

_MAX_DEFLATE_RATIO = 1032
_CHUNK_BYTES = 2**20
_COMPRESSED_CHUNK_BYTES = 2**12  # Expands to at most 4 MiB.


@dataclass(frozen=True)
class VoxelStorage:
    """The position, size and compression of the voxel data in a volume file."""

    path: Path
    offset: int
    """The byte offset of the data, or of the compressed stream, in the file."""
    stored_bytes: int
    expected_bytes: int
    """The decompressed size that the header declares."""
    compression: Literal["gzip", "zlib"] | None

    @classmethod
    def locate(cls, path: Path, reader: sitk.ImageFileReader) -> "VoxelStorage":
        """Locate the voxel data in `path`, whose header `reader` has read. Refuses data in a detached file."""
        voxel_count, file_bytes = math.prod(reader.GetSize()), path.stat().st_size
        extension = path.suffix.lower()
        if extension not in (".nrrd", ".mha"):
            # ITK reports a float pixel type for scaled integers; `bitpix` is the stored type's.
            expected_bytes = voxel_count * int(reader.GetMetaData("bitpix")) // 8
            return cls(path, 0, file_bytes, expected_bytes, "gzip" if extension == ".gz" else None)
        with path.open("rb") as file:
            fields = _read_text_header(file, ":" if extension == ".nrrd" else "=")
            offset = file.tell()
        if "datafile" in fields or fields.get("elementdatafile", "local") != "local":
            raise InputError(f"{path} stores its voxels in another file. Save it as a single file.")
        stored_bytes = file_bytes - offset
        expected_bytes = voxel_count * sitk.Image([1, 1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        if fields.get("encoding") in ("gzip", "gz"):
            return cls(path, offset, stored_bytes, expected_bytes, "gzip")
        if fields.get("compresseddata", "false").startswith(("t", "1")):
            # ITK decompresses only this many bytes, and returns uninitialized voxels if they are too few or undeclared.
            if not (declared_bytes := fields.get("compresseddatasize", "")).isdecimal():
                raise InputError(f"{path} is compressed but has no CompressedDataSize. Export it again, uncompressed.")
            return cls(path, offset, min(stored_bytes, int(declared_bytes)), expected_bytes, "zlib")
        is_text = fields.get("encoding") in ("ascii", "text", "txt") or fields.get("binarydata") == "false"
        return cls(path, offset, stored_bytes, voxel_count if is_text else expected_bytes, None)

    def check_file_size(self) -> None:
        """Refuse a file that is too small for its header, without reading its data."""
        if self.stored_bytes * (_MAX_DEFLATE_RATIO if self.compression else 1) < self.expected_bytes:
            raise InputError(
                f"{self.path} is cut short: its header declares {self.expected_bytes:,} bytes of voxels, which its "
                f"{self.stored_bytes:,} bytes of data cannot hold. Export or copy it again."
            )

    def verify_stream(self) -> None:
        """Decompress in constant memory. Raises EOFError, OSError or `zlib_ng.error` if the stream is damaged."""
        if self.compression is None:
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if self.compression == "gzip":
                with gzip_ng.GzipFile(fileobj=file) as stream:
                    byte_count = read_to_end(stream)
            else:
                byte_count = _count_zlib_bytes(file, self.stored_bytes)
        if byte_count < self.expected_bytes:
            raise EOFError(f"{byte_count} of {self.expected_bytes} bytes")


def read_to_end(stream: gzip_ng.GzipFile) -> int:
    """Discard and count the remaining bytes. A gzip stream verifies its checksum only at its end."""
    return sum(map(len, iter(lambda: stream.read(_CHUNK_BYTES), b"")))


def _count_zlib_bytes(file: BinaryIO, stored_bytes: int) -> int:
    decompressor = zlib_ng.decompressobj(zlib_ng.MAX_WBITS | 32)  # A zlib or gzip header, as MetaIO accepts.
    byte_count = 0
    while not decompressor.eof:
        if not (chunk := file.read(min(_COMPRESSED_CHUNK_BYTES, stored_bytes))):
            raise EOFError("the compressed stream has no end marker")
        stored_bytes -= len(chunk)
        byte_count += len(decompressor.decompress(chunk))
    return byte_count


def _read_text_header(file: BinaryIO, separator: str) -> dict[str, str]:
    """Return the fields in lowercase, without spaces in their keys. Leaves `file` at the first byte of the data."""
    fields = {}
    for line in iter(lambda: file.readline(_CHUNK_BYTES), b""):
        if separator == ":" and not line.rstrip(b"\r\n"):
            break
        key, _, value = line.decode("ascii", "replace").lower().partition(separator)
        if not value.startswith("="):  # NRRD's `key:=value` is user metadata.
            fields["".join(key.split())] = value.strip()
        if "elementdatafile" in fields:
            break
    return fields
