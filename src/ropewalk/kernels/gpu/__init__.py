"""The GPU backend: Triton programs and their launch."""

from ropewalk._errors import require

require("triton", "triton")
