"""`check --model`. docs/checking.md explains it.

`calls` makes a case of each call. `trial` runs the model whole on the sets of `inputs`, and holds
each to its `baseline`, which comes from `walks` on the host and is measured by `distance`.
`diagnosis` then ranks the failures, and bisects a fault of the compiler.
"""
