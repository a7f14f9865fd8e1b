description: >-
  RCCL on AMD GPUs, one axis at a time: channels, transport, copy engine, protocol, algorithm and start-up order.
backend: rccl
suite: quick
repeats: 10
arms:
  - name: default
    repeats: 20

  # A minimum alone is only a floor, and RCCL's own minimum is 2, so both bounds are set. 32 is the ceiling on Radeon.
  - name: channels
    matrix:
      NCCL_MIN_NCHANNELS+NCCL_MAX_NCHANNELS: [1, 4, 16, 32]

  # P2P is tried first, then shared memory, then the network.
  - name: p2p
    env: {NCCL_P2P_LEVEL: SYS, HSA_FORCE_FINE_GRAIN_PCIE: 1}
  - name: shm
    env: {NCCL_P2P_DISABLE: 1}
  - name: sockets
    env: {NCCL_P2P_DISABLE: 1, NCCL_SHM_DISABLE: 1, NCCL_IB_DISABLE: 1}

  # How the small uploads made during initialisation travel. The runtime reads these, so RCCL's log cannot confirm them.
  - name: no-sdma
    env: {HSA_ENABLE_SDMA: 0}
  - name: no-blit
    env: {GPU_FORCE_BLIT_COPY_SIZE: 0}

  - name: protocol
    matrix:
      NCCL_PROTO: [LL, Simple]
  # Where the hardware does not support LL128, forcing it corrupts data by design.
  - name: ll128-unsafe
    unsafe: true
    env: {NCCL_PROTO: LL128, RCCL_LL128_FORCE_ENABLE: 1}

  # Only all_reduce has a tree. The other collectives fall back to the ring or are refused, depending on the version.
  - name: algorithm
    matrix:
      NCCL_ALGO: [Ring, Tree]

  - name: reversed-devices
    device_order: reversed
  - name: lazy-init
    init: lazy
  # Logging slows initialisation, which can hide a race.
  - name: no-debug-log
    debug_log: false
