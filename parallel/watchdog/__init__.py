"""Ends a job whose rank is killed, frozen or cut off, and says which.

Beside each rank runs a small process, its sentry. Being a process, it answers however busy the rank is, sees that the
rank is dead or stopped, and can kill it. Rank 0's sentry is the `hub`, and the others are `spoke`s that connect to it.
`guard` is the rank's own side.
"""
