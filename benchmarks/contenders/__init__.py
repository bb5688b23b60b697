"""One module per library. Its `prepare(workload, threads)` returns the call to time.

Each uses the fastest form that the library offers for the job, and allocates its outputs.
"""
