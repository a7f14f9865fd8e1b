description: >-
  NCCL on NVIDIA GPUs, one axis at a time: channels, transport, memory, protocol, algorithm and start-up order.
backend: nccl
suite: quick
repeats: 10
arms:
  - name: default
    repeats: 20

  # A minimum alone is only a floor, so both bounds are set. 32 is the ceiling before NCCL 2.25.
  - name: channels
    env: {NCCL_NVLS_ENABLE: 0}  # NVLink SHARP has channels of its own
    matrix:
      NCCL_MIN_NCHANNELS+NCCL_MAX_NCHANNELS: [1, 4, 16, 32]

  # P2P is tried first, then shared memory, then the network. NVLink SHARP would bypass all three.
  # A 0 for a *_DISABLE undoes an inherited 1.
  - name: p2p
    env: &p2p {NCCL_P2P_DISABLE: 0, NCCL_P2P_LEVEL: SYS, NCCL_NVLS_ENABLE: 0}
  - name: shm
    env: &shm {NCCL_P2P_DISABLE: 1, NCCL_SHM_DISABLE: 0, NCCL_NVLS_ENABLE: 0}
  - name: sockets
    env: &sockets {NCCL_P2P_DISABLE: 1, NCCL_SHM_DISABLE: 1, NCCL_IB_DISABLE: 1, NCCL_NET: Socket, NCCL_NVLS_ENABLE: 0}

  # Also makes NCCL connect during initialisation, and not at first use.
  - name: no-cumem
    env: {NCCL_CUMEM_ENABLE: 0}

  - name: protocol
    matrix:
      NCCL_PROTO: [LL, Simple]
  # Where the hardware does not support LL128, forcing it corrupts data by design.
  - name: ll128-unsafe
    unsafe: true
    env: {NCCL_PROTO: LL128}

  # Only all_reduce has a tree. The other collectives fall back to the ring or are refused, depending on the version.
  - name: algorithm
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
