"""What a kernel does with its pointers, as its source shows."""

from dataclasses import dataclass, field


@dataclass
class Access:
    #: The names of the pointer parameters, in order.
    pointers: list[str]
    written: set[str] = field(default_factory=set)
    #: Those that the kernel stores to before it loads from them, if it ever does.
    stored_first: set[str] = field(default_factory=set)
    #: False if another run may give other bits.
    is_reproducible: bool = True
