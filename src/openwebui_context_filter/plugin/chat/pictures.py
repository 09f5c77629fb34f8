"""A picture's size in pixels, read from the first bytes of its data URL."""

import base64
import contextlib
import re
import struct

DATA_URL = re.compile(r"data:image/[\w.+-]{1,30};base64,[A-Za-z0-9+/=]{200,}+")
MOST_JPEG_SEGMENTS = 200


def bytes_at(url: str, offset: int, length: int) -> bytes:
    start = url.index(",", 0, 100) + 1 + offset // 3 * 4
    return base64.b64decode(url[start : start + 64])[offset % 3 :][:length]


def jpeg_sides(url: str) -> tuple[int, ...]:
    offset = 2
    for _ in range(MOST_JPEG_SEGMENTS):
        kind, length, *sides = struct.unpack(">xBHxHH", bytes_at(url, offset, 9))
        if 0xC0 <= kind <= 0xCF and kind not in (0xC4, 0xC8, 0xCC):
            return tuple(sides)
        offset += 2 + length
    return 0, 0


def sides_of(url: str) -> tuple[int, ...]:
    head = bytes_at(url, 0, 30)
    if head.startswith(b"\x89PNG"):
        return struct.unpack(">II", head[16:24])
    if head.startswith(b"GIF8"):
        return struct.unpack("<HH", head[6:10])
    if head[8:16] == b"WEBPVP8 ":
        return tuple(side & 0x3FFF for side in struct.unpack("<HH", head[26:30]))
    if head[8:16] == b"WEBPVP8X":
        return tuple(int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
    if head[8:16] == b"WEBPVP8L":
        bits = int.from_bytes(head[21:25], "little")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return jpeg_sides(url) if head.startswith(b"\xff\xd8") else (0, 0)


def pixels_of(url: str) -> int:
    """0 for a link, or for data that cannot be read."""
    with contextlib.suppress(ValueError, struct.error):
        width, height = sides_of(url)
        return width * height
    return 0
