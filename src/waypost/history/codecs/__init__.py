"""Values of declared types, stored as readable JSON and read back equal.

The types always come from the code. A stored value names none, except to pick a member of a declared union.
"""

from waypost.history.codecs.codec import Codec, codec_for
from waypost.history.codecs.signature import Signature

__all__ = ["Codec", "Signature", "codec_for"]
