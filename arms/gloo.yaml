description: >
  The axes that are real on Gloo, on one node. Each interface named is a device with its own sockets, which is
  Gloo's counterpart of a channel.
backend: gloo
suite: quick
repeats: 5
arms:
  - name: devices1
    env: {GLOO_SOCKET_IFNAME: lo}
  - name: devices2
    env: {GLOO_SOCKET_IFNAME: "lo,lo"}
  - name: devices4
    env: {GLOO_SOCKET_IFNAME: "lo,lo,lo,lo"}
  - name: lazy
    init: lazy
    env: {TORCH_GLOO_LAZY_INIT: 1}
