"""Usage: touch_memory.py BYTES. Uses that much memory and frees it, just before a trial.

A virtual machine gives memory back to its host once it has been free for a moment, and using it
again is several times slower. Without this, a contender's speed depends on who ran before it.
"""

import mmap
import sys

memory = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE)
if hasattr(mmap, "MADV_HUGEPAGE"):
    memory.madvise(mmap.MADV_HUGEPAGE)
for offset in range(0, len(memory), mmap.PAGESIZE):
    memory[offset] = 1
