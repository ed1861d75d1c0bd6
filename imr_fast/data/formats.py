"""Naming a file's format by its first bytes, for the message that refuses it."""

_MARKS = {
    b"PK\x03\x04": "a zip archive, or a spreadsheet (.xlsx, .ods); unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file (.xls, .doc); save it as CSV or as plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"BZh": "compressed with bzip2; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"7z\xbc\xaf": "a 7z archive; unpack it",
    b"%PDF": "a PDF, which is not read",
    b"{\\rtf": "rich text (RTF); save it as plain text",
    b"SQLite format": "an SQLite database; export it as CSV",
    b"\x89HDF": "an HDF5 file; save its arrays as .npz",
    b"ARROW1": "an Arrow file; save it as Parquet or CSV",
    b"\xff\xff\xff\xff": "an Arrow stream; save it as Parquet or CSV",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"\x93NUMPY": "a NumPy array; name it .npy",
    **{bytes([0x80, n]): "a pickle, which is never loaded" for n in range(2, 6)},
}
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*")


def is_picture(start: bytes) -> bool:
    is_bitmap = start.startswith(b"BM") and start[6:10] == bytes(4)
    return start.startswith(_PICTURES) or is_bitmap or start[8:12] == b"WEBP"


def other_than_text(start: bytes) -> str | None:
    """What the file is, and what to do about it."""
    if is_picture(start):
        return "a picture, which only `solve` and `predict` read, as a maze"
    return next((what for mark, what in _MARKS.items() if start.startswith(mark)), None)
