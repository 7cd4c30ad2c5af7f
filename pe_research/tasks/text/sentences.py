"""Where sentences end, in any script that marks it."""

import re

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

# Unicode's Sentence_Terminal from U+0080 to U+FFFF, with the marks of Greek, Tibetan and Khmer.
_TERMINATORS = (
    "\u037e\u0589\u061d\u061e\u061f\u06d4\u0700\u0701\u0702\u07f9\u0837\u0839\u083d\u083e"
    "\u0964\u0965\u0f0d\u0f0e\u104a\u104b\u1362\u1367\u1368\u166e\u1735\u1736\u17d4\u17d5"
    "\u1803\u1809\u1944\u1945\u1aa8\u1aa9\u1aaa\u1aab\u1b5a\u1b5b\u1b5e\u1b5f\u1b7d\u1b7e"
    "\u1c3b\u1c3c\u1c7e\u1c7f\u203c\u203d\u2047\u2048\u2049\u2e2e\u2e3c\u2e53\u2e54\u3002"
    "\ua4ff\ua60e\ua60f\ua6f3\ua6f7\ua876\ua877\ua8ce\ua8cf\ua92f\ua9c8\ua9c9\uaa5d\uaa5e"
    "\uaa5f\uaaf0\uaaf1\uabeb\ufe52\ufe56\ufe57\uff01\uff0e\uff1f\uff61"
)
# A full stop must end its token, since it also stands in numbers and names.
ENDS_SENTENCE = re.compile(rf"""\n|[.!?]["')\]]*$|[{_TERMINATORS}]""")

_CODES = np.array([int.from_bytes(mark.encode()) for mark in _TERMINATORS], np.uint32)


def token_tails(spellings: list[bytes]) -> Int[np.ndarray, "2 vocab"]:
    """The last three bytes of each token as a number, and how many bits that has."""
    tails = [spelling[-3:] for spelling in spellings]
    return np.array([(int.from_bytes(tail), 8 * len(tail)) for tail in tails], np.uint32).T


def completes_terminator(
    tails: Int[np.ndarray, "2 vocab"], tokens: Int[Array, "T"]
) -> Bool[Array, "T"]:
    """A terminator has two or three bytes, which may be in as many tokens."""
    own, bits = jnp.asarray(tails)[:, tokens]
    recent = own
    for _ in range(2):
        recent = jnp.pad(recent[:-1], (1, 0)) << bits | own
    return jnp.isin(recent & 0xFFFFFF, _CODES) | jnp.isin(recent & 0xFFFF, _CODES)
