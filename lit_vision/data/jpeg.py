"""JPEG header editing, which lets the decoder skip the rows below a crop."""

from typing import NamedTuple

START_OF_IMAGE = b"\xff\xd8"
START_OF_FRAME_MARKERS = b"\xc0\xc1\xc2"  # these segments hold the image size
START_OF_SCAN_MARKER = 0xDA
APP1_MARKER = 0xE1  # EXIF or XMP, which may specify an orientation
MARGIN_ROWS = 32  # decoded below the crop, so that chroma is upsampled as in the full image


class Jpeg(NamedTuple):
    """An encoded JPEG and its size."""

    content: bytes
    height_offset: int  # of the header's height field in `content`
    width: int
    height: int

    @staticmethod
    def parse_upright(content: bytes) -> Jpeg | None:
        """Parse the header. Return None for another format, or if metadata may specify an orientation."""
        if not content.startswith(START_OF_IMAGE):
            return None
        jpeg = None
        offset = len(START_OF_IMAGE)
        while content[offset : offset + 1] == b"\xff" and len(content) > offset + 9:
            marker = content[offset + 1]
            if marker == APP1_MARKER:
                return None
            if marker == START_OF_SCAN_MARKER:
                break
            if marker in START_OF_FRAME_MARKERS:
                height = _read_uint16(content, offset + 5)
                width = _read_uint16(content, offset + 7)
                jpeg = Jpeg(content, offset + 5, width, height) if width and height else None
            offset += 2 + _read_uint16(content, offset + 2)
        return jpeg

    def truncate_below(self, row: float) -> Jpeg:
        """Return a JPEG that ends shortly after `row`: a decoder stops at the height in the header."""
        height = min(self.height, 8 * ((int(row) + MARGIN_ROWS) // 8))
        offset = self.height_offset
        content = b"".join([self.content[:offset], height.to_bytes(2), self.content[offset + 2 :]])
        return self._replace(content=content, height=height)


def _read_uint16(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + 2])
