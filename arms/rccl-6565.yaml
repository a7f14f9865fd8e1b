description: >
  The eight arms that were swept for ROCm issue 6565, in which all_gather silently returned wrong data on two
  Radeon cards: 135 cold starts over channel counts and transports. Add --backend gloo to run it on a CPU.
backend: [rccl, nccl]
suite: upstream
arms:
  - name: default
    repeats: 20
  - name: p2pdisable
    repeats: 20
    env: {NCCL_P2P_DISABLE: 1}
  - name: prod
    repeats: 20
    env: {NCCL_P2P_DISABLE: 1, HSA_ENABLE_SDMA: 0}
  - name: ch1
    repeats: 15
    env: {NCCL_P2P_DISABLE: 1, NCCL_MIN_NCHANNELS: 1, NCCL_MAX_NCHANNELS: 1}
  - name: ch4
    repeats: 15
    env: {NCCL_P2P_DISABLE: 1, NCCL_MIN_NCHANNELS: 4}
  - name: ch8
    repeats: 15
    env: {NCCL_P2P_DISABLE: 1, NCCL_MIN_NCHANNELS: 8}
  - name: ch16
    repeats: 15
    env: {NCCL_P2P_DISABLE: 1, NCCL_MIN_NCHANNELS: 16}
  - name: shmoff
    repeats: 15
    env: {NCCL_SHM_DISABLE: 1}
