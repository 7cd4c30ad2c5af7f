"""Train populations of small Transformers and measure how positional encodings extrapolate."""

import os

# pandas would start an idle thread of Arrow's, and so a second arena: see training/allocator.py.
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
