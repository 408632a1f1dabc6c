"""FlashAttention 2's package. Import from here, or call `install()` to make `import flash_attn` give it."""

import sys

from atomattn.compat.flash_attn import bert_padding, flash_attn_interface
from atomattn.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from atomattn.compat.stand_in import stand_in

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

# The release whose signatures these are. Callers choose their keywords by it.
__version__ = "2.8.4"


def install() -> None:
    """Makes `import flash_attn` give this package, for the rest of the process."""
    stand_in(
        "flash_attn",
        __version__,
        {
            "flash_attn": sys.modules[__name__],
            "flash_attn.bert_padding": bert_padding,
            "flash_attn.flash_attn_interface": flash_attn_interface,
        },
    )
