"""task=verify: each rank notes what its layers computed, and the reference then works each of them out again."""
