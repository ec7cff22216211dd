"""A script that compiles the grammar on its input, in a process that may die of it.

llguidance recurses along `$ref`s and properties, and does not bound all of its time. Run by path, this starts quickly.
"""

import resource
import sys
import threading

from llguidance import LLMatcher

_CPU_S = 2
_STACK = 1 << 20  # bytes; less than any thread of the process that will compile it again

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_S, _CPU_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
