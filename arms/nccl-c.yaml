description: >-
  NCCL or RCCL through the C API, on each kind of memory. Add --library for a build of your own.
  An arm whose path the log does not show is inconclusive: symmetric memory needs NCCL 2.27, and copy engines 2.28.
  RCCL ignores such memory by default, so there each arm also gets the variable that turns it on.
backend: [rccl, nccl]
suite: quick
repeats: 5
arms:
  - name: default
    route: c
  - name: registered
    memory: registered
  - name: symmetric
    memory: symmetric
  # With no kernel at all, for the collectives that only move data.
  - name: copy-engine
    memory: symmetric
    env: {NCCL_CTA_POLICY: 2}
