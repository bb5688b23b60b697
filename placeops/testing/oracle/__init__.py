"""The exact results that a kernel is compared with, and how far it may be from them."""
