description: >-
  RCCL on AMD GPUs, one axis at a time: its own paths, channels, transport, copy engine, protocol, algorithm and
  start-up order.
backend: rccl
suite: quick
repeats: 10
arms:
  - name: default
    repeats: 20

  # MI300X and later send most calls by these four paths, which bypass the ring with its channels, transports and
  # protocols. Each is turned off alone, which also lets the next in line take its calls, and then all together.
  - name: no-dda
    env: &no-dda {RCCL_DDA_ENABLE: 0}
  - name: no-direct
    env: &no-direct
      RCCL_DIRECT_ALLGATHER_DISABLE: 1
      RCCL_DIRECT_ALLGATHER_THRESHOLD: -1  # for releases without the switch above
      RCCL_DIRECT_REDUCE_SCATTER_DISABLE: 1
  - name: no-msccl
    env: &no-msccl {RCCL_MSCCL_ENABLE: 0}
  - name: no-mscclpp
    env: &no-mscclpp {RCCL_MSCCLPP_ENABLE: 0}
  - name: ring
    env: &ring {<<: [*no-dda, *no-direct, *no-msccl, *no-mscclpp]}

  # A minimum alone is only a floor, and RCCL's own minimum is 2, so both bounds are set. 32 is the ceiling on Radeon.
  - name: channels
    env: *ring
    matrix:
      NCCL_MIN_NCHANNELS+NCCL_MAX_NCHANNELS: [1, 4, 16, 32]

  # P2P is tried first, then shared memory, then the network. The zeros undo an inherited 1.
  - name: p2p
    env: &p2p {<<: *ring, NCCL_P2P_DISABLE: 0, NCCL_P2P_LEVEL: SYS, HSA_FORCE_FINE_GRAIN_PCIE: 1}
  - name: shm
    env: &shm {<<: *ring, NCCL_P2P_DISABLE: 1, NCCL_SHM_DISABLE: 0}
  - name: sockets
    env: &sockets {<<: *ring, NCCL_P2P_DISABLE: 1, NCCL_SHM_DISABLE: 1, NCCL_IB_DISABLE: 1, NCCL_NET: Socket}

  # How the small uploads made during initialisation travel. The runtime reads these, so RCCL's log cannot confirm them.
  - name: no-sdma
    env: {<<: *ring, HSA_ENABLE_SDMA: 0}
  - name: no-blit
    env: {<<: *ring, GPU_FORCE_BLIT_COPY_SIZE: 0}

  - name: protocol
    env: *ring
    matrix:
      NCCL_PROTO: [LL, Simple]
  # Where the hardware does not support LL128, forcing it corrupts data by design. RCCL has no LL128 for Radeon cards:
  # there it takes another protocol or refuses the call, and the report says which.
  - name: ll128-unsafe
    unsafe: true
    env: {<<: *ring, NCCL_PROTO: LL128, RCCL_LL128_FORCE_ENABLE: 1}

  # Only all_reduce has a tree. The other collectives fall back to the ring or are refused, depending on the version.
  - name: algorithm
    env: *ring
    matrix:
      NCCL_ALGO: [Ring, Tree]

  - name: reversed-devices
    device_order: reversed
  # A fault can need both an order of devices and a transport, as in NCCL issue 1906.
  - {name: reversed-p2p, device_order: reversed, env: *p2p}
  - {name: reversed-shm, device_order: reversed, env: *shm}
  - {name: reversed-sockets, device_order: reversed, env: *sockets}

  - name: lazy-init
    init: lazy
  # Logging slows initialisation, which can hide a race.
  - name: no-debug-log
    debug_log: false
