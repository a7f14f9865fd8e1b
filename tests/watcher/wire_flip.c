/* Preloaded, it flips one bit of what a rank receives from a socket, below torch and below the library.
 * FLIP="RANK NTH BYTE": on that rank, in the nth receive of at least 2 KiB, bit 6 of that byte of one 32-bit word. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

ssize_t recv(int socket, void *buffer, size_t length, int flags) {
  static ssize_t (*real)(int, void *, size_t, int);
  static int seen;
  if (!real) real = dlsym(RTLD_NEXT, "recv");
  ssize_t got = real(socket, buffer, length, flags);
  const char *flip = getenv("FLIP"), *own = getenv("RANK");
  int rank, nth, byte;
  if (got >= 2048 && flip && own && sscanf(flip, "%d %d %d", &rank, &nth, &byte) == 3 && rank == atoi(own) &&
      __atomic_add_fetch(&seen, 1, __ATOMIC_RELAXED) == nth) {
    ((uint8_t *)(((uintptr_t)buffer + 1024) & ~(uintptr_t)3))[byte] ^= 64;
    fprintf(stderr, "flipped a bit on the wire\n");
  }
  return got;
}
