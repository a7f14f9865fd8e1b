description: FlagCX's four runners. Each arm's log must show which one really ran.
backend: flagcx
suite: quick
repeats: 3
# With two clusters and fewer than four ranks, a cluster has one rank, and FlagCX falls back to the host runner.
nproc: 4
# FlagCX ignores torch's timeouts, so a hung trial lasts this long.
timeout: 60
arms:
  # The default: a thin layer over the vendor's library.
  - name: homo

  # Staged through host memory. On one vendor's hardware USE_HOST_COMM does nothing without the split.
  - name: host
    env: {FLAGCX_CLUSTER_SPLIT_LIST: 2, FLAGCX_USE_HOST_COMM: 1, FLAGCX_TOPO_DETECTION_DISABLE: 1}

  # The vendor's library inside each cluster, and FlagCX's transport between them.
  - name: hybrid
    env: {FLAGCX_CLUSTER_SPLIT_LIST: 2}

  # FlagCX's own transport and reduction kernel throughout.
  - name: uni
    env: {FLAGCX_USE_HETERO_COMM: 1, FLAGCX_P2P_DISABLE: 1, FLAGCX_VMM_ENABLE: 0}
