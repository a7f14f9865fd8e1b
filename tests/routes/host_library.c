/* A collective library on host memory, with NCCL's ABI, or with -DFLAGCX with FlagCX's. Messages are files.
 *
 * Like the real ones it queues a group's calls until the group ends, so one thread can act for several ranks. It refuses
 * a symmetric call whose buffers lie at different places on different ranks.
 *
 * -DVERSION=22907   what it reports
 * -DBARE            only the symbols of an old release
 * -DALWAYS_RING     accepts windows, and never uses them
 * -DLOSES_TAIL      a pre-multiplied sum of more than 4,096 elements leaves the last one alone
 * -DSTALE_EVERY=n   rank 1's every nth all-reduce writes nothing
 * -DFAILS_LATER     an all-reduce of 77 elements returns at once, and only then reports an error
 * -DCRASHES         as it is loaded
 * -DFLOAT8=OCP      has float8, in that encoding or in FNUZ
 * -DHALVES_PRODUCTS of float8, which for two ranks in OCP gives the bytes that FNUZ would
 * -DFIRST_IS_LOST   a communicator's first reduction writes nothing on rank 1
 * -DBAD_TWO_SHOT    the last element is lost from an all-reduce that RCCL would give to DDA's two-shot kernel
 *
 * Before version 2.28, it cannot deregister two windows of one allocation. Like the real ones, it frees what `realpath`
 * allocated, and calls its own exported functions.
 */
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 23000
#endif

enum { OK, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR };
enum { SUM, PRODUCT, MAX, MIN, AVG, FIRST_OWN_OP };
enum { MOST_RANKS = 16, MOST_WINDOWS = 64, MOST_TASKS = 1 << 14, EVERYONE = -1 };
static const int SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
enum { OCP, FNUZ };
#ifdef FLOAT8
#define LAST_TYPE 11
#else
#define LAST_TYPE 9
#define FLOAT8 OCP
#endif

typedef struct { char *start; size_t size; int symmetric; char *allocation; } Window;
typedef struct {
  char name[200];
  int rank, world, splits, windows, ops, failure, all_reduces, reductions;
  long sent[MOST_RANKS], received[MOST_RANKS];
  Window window[MOST_WINDOWS];
  struct { double value; const void *place; } factor[64];
} Comm;

#ifdef FLAGCX
#define API(name) flagcx##name
#define ALLOCATOR , int allocator
#define SCOPE Comm *scope
typedef struct { char internal[256]; } Id;
typedef struct { int wrapped; } *Stream;
#define IS_STREAM(stream) ((stream) && (stream)->wrapped == 42)
#else
#define API(name) nccl##name
#define ALLOCATOR
#define SCOPE void
typedef struct { char internal[128]; } Id;
typedef void *Stream;
#define IS_STREAM(stream) (!(stream))
#endif

typedef struct {
  const char *name;
  Comm *comm, **split;
  const char *from;
  char *into;
  size_t count;
  int type, op;
  int to, source;          /* a rank, EVERYONE, or MOST_RANKS for nobody */
  int scatters, gathers;   /* whether each peer has a slot of its own in `from`, and in `into` */
  int colour;
  int grouped;             /* whether the caller had a group open */
} Task;

static Task tasks[MOST_TASKS];
static int queued, depth, group_failure;
static char last_error[200];

static void say(const char *variable, const char *format, ...) {
  static FILE *file;
  const char *path = getenv(variable), *wanted = getenv("NCCL_DEBUG_SUBSYS");
  if (!path || !wanted || (strstr(format, "Bytes") && !strstr(wanted, "TUNING"))) return;
  if (!file) setvbuf(file = fopen(path, "w"), NULL, _IOLBF, 0);
  va_list arguments;
  va_start(arguments, format);
  fprintf(file, "host:1:1 [0] ");
  vfprintf(file, format, arguments);
  va_end(arguments);
}

#ifdef CRASHES
__attribute__((constructor)) static void crash(void) { abort(); }
#endif

static void post(Comm *comm, int peer, long place, const void *data, size_t size) {
  char draft[300], path[300];
  snprintf(path, sizeof path, "%s.%d.%d.%ld", comm->name, comm->rank, peer, comm->sent[peer]++);
  snprintf(draft, sizeof draft, "%s.draft%d", comm->name, comm->rank);
  FILE *file = fopen(draft, "w");
  if (!fwrite(&place, sizeof place, 1, file) || fwrite(data, 1, size, file) != size || fclose(file)) abort();
  rename(draft, path);
}

static long take(Comm *comm, int peer, void *data, size_t size) {
  char path[300];
  long place;
  FILE *file;
  snprintf(path, sizeof path, "%s.%d.%d.%ld", comm->name, peer, comm->rank, comm->received[peer]++);
  while (!(file = fopen(path, "r"))) usleep(100);
  if (!fread(&place, sizeof place, 1, file) || fread(data, 1, size, file) != size || fgetc(file) != EOF) abort();
  fclose(file);
  unlink(path);
  return place;
}

static double float8(int code, int type) {
  int bits = type == 10 ? 3 : 2, size = code & 0x7f, exponent = size >> bits, mantissa = size & ((1 << bits) - 1);
  int bias = (type == 10 ? 7 : 15) + (FLOAT8 == FNUZ);
  double value = exponent ? (double)(mantissa + (1 << bits)) * (1L << (exponent - 1)) : mantissa;
  value /= 1L << (bias + bits - 1);
  if (FLOAT8 == OCP && type == 11 && size == 0x7c) value = __builtin_inf();
  if (FLOAT8 == FNUZ ? code == 0x80 : size > (type == 10 ? 0x7e : 0x7c)) value = __builtin_nan("");
  return code & 0x80 ? -value : value;
}

static int nearest_float8(double value, int type) {
  if (value != value) return FLOAT8 == FNUZ ? 0x80 : 0x7f;
  double size = __builtin_fabs(value);
  int code = 0;
  while (code < 0x7f && (float8(code, type) + float8(code + 1, type)) / 2 < size) code++;
  return value < 0 && code ? code | 0x80 : code;
}

static double real(const void *data, int type, size_t at) {
  if (type > 9) return float8(((uint8_t *)data)[at], type);
  uint32_t bits = type == 9 ? (uint32_t)((uint16_t *)data)[at] << 16 : 0;
  float widened;
  memcpy(&widened, &bits, 4);
  return type == 6 ? ((_Float16 *)data)[at] : type == 7 ? ((float *)data)[at] : type == 8 ? ((double *)data)[at] : widened;
}

static void put_real(void *data, int type, size_t at, double value) {
  float narrow = value;
  uint32_t bits;
  memcpy(&bits, &narrow, 4);
  if (type > 9) ((uint8_t *)data)[at] = nearest_float8(value, type);
  if (type == 6) ((_Float16 *)data)[at] = value;
  if (type == 7) ((float *)data)[at] = value;
  if (type == 8) ((double *)data)[at] = value;
  if (type == 9) ((uint16_t *)data)[at] = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define COMBINE(a, b) (op == PRODUCT ? a * b : op == MAX ? (a > b ? a : b) : op == MIN ? (a < b ? a : b) : a + b)
#define WHOLE(number, T)                                                  \
  if (type == number) {                                                   \
    T total = ((T *)shares)[at];                                          \
    for (int rank = 1; rank < world; rank++) total = COMBINE(total, ((T *)shares)[rank * count + at]); \
    ((T *)task->into)[at] = op == AVG ? total / world : total;            \
  }

static void reduce(Task *task, const char *shares) {
  int type = task->type, op = task->op, world = task->comm->world;
  size_t count = task->count, written = count;
  double factor = op == AVG ? 1.0 / world : 1;
  if (op >= FIRST_OWN_OP) {
    const void *place = task->comm->factor[op - FIRST_OWN_OP].place;
    factor = place ? real(place, type, 0) : task->comm->factor[op - FIRST_OWN_OP].value;
#ifdef LOSES_TAIL
    written -= count > 4096;
#endif
  }
#ifdef HALVES_PRODUCTS
  if (type > 9 && op == PRODUCT) factor = 0.5;
#endif
#ifdef FIRST_IS_LOST
  if (task->comm->rank == 1 && !task->comm->reductions++) return;
#endif
#ifdef BAD_TWO_SHOT
  size_t bytes = count * SIZES[type];
  int is_aligned = bytes % (16 * world) == 0 && ((uintptr_t)task->from | (uintptr_t)task->into) % 16 == 0;
  int is_sum = !strcmp(task->name, "AllReduce") && op == SUM && (type == 6 || type == 7 || type == 9);
  written -= is_sum && is_aligned && !task->grouped && bytes > 256 << 10 && bytes <= 8 << 20;
#endif
#ifdef STALE_EVERY
  if (task->comm->rank == 1 && !strcmp(task->name, "AllReduce") && ++task->comm->all_reduces % STALE_EVERY == 0) return;
#endif
  for (size_t at = 0; at < written; at++) {
    WHOLE(0, int8_t) WHOLE(1, uint8_t) WHOLE(2, int32_t) WHOLE(3, uint32_t) WHOLE(4, int64_t) WHOLE(5, uint64_t)
    if (type < 6) continue;
    double total = real(shares, type, at);
    for (int rank = 1; rank < world; rank++) total = COMBINE(total, real(shares, type, rank * count + at));
    put_real(task->into, type, at, total * factor);
  }
}

/* A number for the window and the offset in it; 0 outside any window. */
static long place_of(Comm *comm, const char *address, int symmetric) {
  for (int at = 0; at < comm->windows; at++) {
    Window *window = &comm->window[at];
    if (window->symmetric == symmetric && window->start <= address && address < window->start + window->size)
      return ((long)at + 1) << 40 | (address - window->start);
  }
  return 0;
}

/* In place, one buffer is the rank's own slot of the other. */
static long places(Task *task) {
  size_t own = task->comm->rank * task->count * SIZES[task->type];
  if (!task->from || !task->into) return 0;
  const char *from = task->gathers && task->from == task->into + own ? task->into : task->from;
  const char *into = task->scatters && task->into == task->from + own ? task->from : task->into;
  return 3 * place_of(task->comm, from, 1) + place_of(task->comm, into, 1);
}

static int finish(Task *task) {
  Comm *comm = task->comm;
  size_t size = task->count * SIZES[task->type];
  int result = OK, everyone = task->source == EVERYONE;
  char *shares = task->op >= 0 ? malloc(size * comm->world + 1) : NULL;
  for (int peer = 0; peer < comm->world; peer++) {
    if (!everyone && peer != task->source) continue;
    char *slot = shares ? shares + peer * size : task->into + (task->gathers ? peer * size : 0);
    if (take(comm, peer, slot, size) != places(task) && size) result = INVALID_USAGE;
  }
  if (shares && everyone) reduce(task, shares);
  free(shares);
  if (result) strcpy(last_error, "the buffers are not symmetric");
  if (place_of(comm, task->into, 0)) say("NCCL_DEBUG_FILE", "NCCL INFO rank %d - IPC reuse buffer %p \n", comm->rank, task->into);
#ifndef ALWAYS_RING
  if (places(task) && !comm->rank)
    say("NCCL_DEBUG_FILE", "NCCL INFO %s [Symmetric]: %zu Bytes -> Kernel Host nchannels 1\n", task->name, size);
#endif
  return result;
}

static void finish_split(Task *task) {
  Comm *parent = task->comm, *comm = calloc(1, sizeof *comm);
  for (int peer = 0, colour; peer < parent->world; peer++) {
    take(parent, peer, &colour, sizeof colour);
    comm->world += colour == task->colour;
    comm->rank += colour == task->colour && peer < parent->rank;
  }
  snprintf(comm->name, sizeof comm->name, "%.150s-%d-%d", parent->name, parent->splits++, task->colour);
  *task->split = task->colour < 0 ? NULL : comm;
}

int API(GroupStart)(SCOPE) { return depth++, OK; }

int API(GroupEnd)(SCOPE) {
  if (--depth) return OK;
  int result = group_failure, number = result ? 0 : queued;
  queued = group_failure = 0;
  for (Task *task = tasks; task < tasks + number; task++) {
    size_t size = task->count * SIZES[task->type];
    for (int peer = 0; peer < task->comm->world; peer++) {
      if (task->split) post(task->comm, peer, 0, &task->colour, sizeof task->colour);
      else if (task->to == EVERYONE || task->to == peer)
        post(task->comm, peer, places(task), task->from + (task->scatters ? peer * size : 0), size);
    }
  }
  for (Task *task = tasks; task < tasks + number; task++) {
    if (task->split) finish_split(task);
    else result |= finish(task);
  }
  return result;
}

static int enqueue(Task task, Stream stream) {
  int result = OK;
  if (task.type > LAST_TYPE || !IS_STREAM(stream)) {
    snprintf(last_error, sizeof last_error, "%s : invalid type %d", task.name, task.type);
    say("NCCL_DEBUG_FILE", "x.c:1 NCCL WARN %s\n", last_error);
    result = group_failure = INVALID_ARGUMENT;
  }
#ifdef FAILS_LATER
  if (task.count == 77) return task.comm->failure = REMOTE_ERROR, OK;
#endif
  task.grouped = depth > 0;
  tasks[queued++] = task;
  depth++;
#ifdef FLAGCX
  return result | API(GroupEnd)(task.comm);
#else
  return result | API(GroupEnd)();
#endif
}

#define BUFFERS const void *from, void *into, size_t count, int type
#define ON Comm *comm, Stream stream
#define CALL(name, ...) enqueue((Task){#name, comm, NULL, __VA_ARGS__}, stream)
#define AT_ROOT (comm->rank == root ? EVERYONE : MOST_RANKS)

int API(AllReduce)(BUFFERS, int op, ON) { return CALL(AllReduce, from, into, count, type, op, EVERYONE, EVERYONE); }
int API(Reduce)(BUFFERS, int op, int root, ON) { return CALL(Reduce, from, into, count, type, op, root, AT_ROOT); }
int API(ReduceScatter)(BUFFERS, int op, ON) { return CALL(ReduceScatter, from, into, count, type, op, EVERYONE, EVERYONE, 1); }
int API(Broadcast)(BUFFERS, int root, ON) { return CALL(Broadcast, from, into, count, type, -1, AT_ROOT, root); }
int API(AllGather)(BUFFERS, ON) { return CALL(AllGather, from, into, count, type, -1, EVERYONE, EVERYONE, 0, 1); }
int API(Send)(const void *from, size_t count, int type, int peer, ON) { return CALL(Send, from, NULL, count, type, -1, peer, MOST_RANKS); }
int API(Recv)(void *into, size_t count, int type, int peer, ON) { return CALL(Recv, NULL, into, count, type, -1, MOST_RANKS, peer); }

int API(GetVersion)(int *version) { return *version = VERSION, OK; }
const char *API(GetLastError)(Comm *comm) { return last_error; }
int API(CommGetAsyncError)(Comm *comm, int *failure) { return *failure = comm->failure, OK; }

int API(CommDestroy)(Comm *comm) {
  for (int at = 0; at < comm->windows; at++)
    if (comm->window[at].size) return strcpy(last_error, "a buffer is still registered"), INVALID_USAGE;
  return free(comm), OK;
}

int API(GetUniqueId)(Id *id) {
  memset(id, 0, sizeof *id);
  snprintf(id->internal, 120, "%s/XXXXXX", MAILBOX);
  strcpy(id->internal + sizeof *id - 4, "end");  /* shows an id that was cut short, or at its first zero */
  return close(mkstemp(id->internal));
}

static int start(Comm **made, int world, const Id *id, int rank) {
  if (strcmp(id->internal + sizeof *id - 4, "end")) return INVALID_ARGUMENT;
  free(realpath(MAILBOX, NULL));
  Comm *comm = *made = calloc(1, sizeof *comm);
  memcpy(comm->name, id->internal, 120);
  comm->world = world, comm->rank = rank;
  return OK;
}

#ifdef FLAGCX
int API(CommInitRank)(Comm **comm, int world, Id *id, int rank) {
  say("FLAGCX_DEBUG_FILE", "FLAGCX INFO Intra-node topology: localRank=%d\n", rank);
  return start(comm, world, id, rank);
}

static int wrap(Stream *stream, void *own) { return (*stream = malloc(sizeof **stream))->wrapped = 42, OK; }
int API(DeviceHandleInit)(void ***table) {
  static void *functions[13] = {[12] = wrap};
  return *table = functions, OK;
}
#else
int API(CommInitRank)(Comm **comm, int world, Id id, int rank) { return start(comm, world, &id, rank); }

int API(RedOpCreatePreMulSum)(int *op, void *scalar, int type, int on_host, Comm *comm) {
  if (type > LAST_TYPE) return enqueue((Task){"PreMulSum", comm, .type = type}, NULL);
  comm->factor[comm->ops].value = on_host ? real(scalar, type, 0) : 0;
  comm->factor[comm->ops].place = on_host ? NULL : scalar;
  return *op = FIRST_OWN_OP + comm->ops++, OK;
}
#endif

#ifndef BARE
int API(AlltoAll)(BUFFERS, ON) { return CALL(AlltoAll, from, into, count, type, -1, EVERYONE, EVERYONE, 1, 1); }
int API(Gather)(BUFFERS, int root, ON) { return CALL(Gather, from, into, count, type, -1, root, AT_ROOT, 0, 1); }
int API(Scatter)(BUFFERS, int root, ON) { return CALL(Scatter, from, into, count, type, -1, AT_ROOT, root, 1); }

static Window allocations[256];
static int allocated;

int API(MemAlloc)(void **address, size_t size ALLOCATOR) {
  int result = posix_memalign(address, 4096, size);
  allocations[allocated++] = (Window){*address, size};
  return result;
}

static char *allocation_of(char *address) {
  for (Window *each = allocations; each < allocations + allocated; each++)
    if (each->start <= address && address < each->start + each->size) return each->start;
  return NULL;
}

int API(CommRegister)(Comm *comm, void *start, size_t size, void **handle ALLOCATOR) {
  comm->window[comm->windows] = (Window){start, size, 0};
  return *handle = &comm->window[comm->windows++], OK;
}

int API(CommDeregister)(Comm *comm, Window *handle ALLOCATOR) { return handle->size = 0, OK; }

int API(CommWindowDeregister)(Comm *comm, Window *window ALLOCATOR) {
  for (Window *other = comm->window; VERSION < 22800 && other < comm->window + comm->windows; other++)
    if (!other->size && other->allocation == window->allocation)
      return strcpy(last_error, "the allocation is already unmapped"), INVALID_ARGUMENT;
  return window->size = 0, OK;
}

int API(CommWindowRegister)(Comm *comm, void *start, size_t size, void **window, int flags ALLOCATOR) {
  if ((uintptr_t)start % 4096 || flags != 1) return INVALID_ARGUMENT;
  comm->window[comm->windows] = (Window){start, size, 1, allocation_of(start)};
  return *window = &comm->window[comm->windows++], OK;
}

#ifndef FLAGCX
int API(CommSplit)(Comm *comm, int colour, int key, Comm **made, void *config) {
  return enqueue((Task){"Split", comm, made, .colour = colour}, NULL);
}
#endif
#endif
