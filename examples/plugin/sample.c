/* A device plug-in with two devices of 1 GiB each. Their memory is the host's, and each stream is a thread.
 *
 *   cc -shared -fPIC -pthread -I include examples/plugin/sample.c -o plugins/sample.so
 *   CUSTOM_DEVICE_ROOT=plugins refrain devices
 *
 * With -DOPAQUE the host cannot dereference its addresses, as with most real hardware. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "refrain_plugin.h"

#ifdef OPAQUE
#define NAME "opaque"
#define FLAGS 0
#define DISGUISE (UINT64_C(1) << 62)
#else
#define NAME "sample"
#define FLAGS REFRAIN_HOST_ADDRESSABLE
#define DISGUISE 0
#endif

enum { DEVICES = 2, CAPACITY = 1 << 30, QUEUED = 64, NO_THREAD = 2 };

typedef struct {
  void *to;
  const void *from;
  size_t bytes;
} Copy;

struct RefrainStream {
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  Copy ring[QUEUED];
  uint64_t queued, finished;
  int is_closing;
};

struct RefrainEvent {
  RefrainStream *stream;
  uint64_t count;
};

static atomic_size_t used[DEVICES];

static const char *status_text(int status) { return status == NO_THREAD ? "no thread can start" : "out of memory"; }

static int device_count(uint32_t *count) {
  *count = DEVICES;
  return 0;
}

static int capacity(uint32_t device, size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = CAPACITY - used[device];
  *total_bytes = CAPACITY;
  return 0;
}

static int allocate(uint32_t device, size_t bytes, uint64_t *address) {
  void *memory;
  size_t before = used[device];
  do {
    if (bytes > CAPACITY - before) return REFRAIN_OUT_OF_MEMORY;
  } while (!atomic_compare_exchange_weak(&used[device], &before, before + bytes));
  if (posix_memalign(&memory, 256, bytes) != 0) {
    used[device] -= bytes;
    return REFRAIN_OUT_OF_MEMORY;
  }
  *address = (uintptr_t)memory ^ DISGUISE;
  return 0;
}

static void release(uint32_t device, uint64_t address, size_t bytes) {
  free((void *)(uintptr_t)(address ^ DISGUISE));
  used[device] -= bytes;
}

static void *serve(void *argument) {
  RefrainStream *stream = argument;
  pthread_mutex_lock(&stream->lock);
  while (!stream->is_closing) {
    if (stream->finished == stream->queued) {
      pthread_cond_wait(&stream->changed, &stream->lock);
      continue;
    }
    const Copy next = stream->ring[stream->finished % QUEUED];
    pthread_mutex_unlock(&stream->lock);
    memcpy(next.to, next.from, next.bytes);
    pthread_mutex_lock(&stream->lock);
    stream->finished++;
    pthread_cond_broadcast(&stream->changed);
  }
  pthread_mutex_unlock(&stream->lock);
  return NULL;
}

static void discard(RefrainStream *stream) {
  pthread_cond_destroy(&stream->changed);
  pthread_mutex_destroy(&stream->lock);
  free(stream);
}

static int stream_create(uint32_t device, RefrainStream **made) {
  (void)device;
  RefrainStream *stream = calloc(1, sizeof *stream);
  if (!stream) return REFRAIN_OUT_OF_MEMORY;
  pthread_mutex_init(&stream->lock, NULL);
  pthread_cond_init(&stream->changed, NULL);
  if (pthread_create(&stream->thread, NULL, serve, stream) != 0) {
    discard(stream);
    return NO_THREAD;
  }
  *made = stream;
  return 0;
}

static void stream_destroy(RefrainStream *stream) {
  pthread_mutex_lock(&stream->lock);
  stream->is_closing = 1;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&stream->lock);
  pthread_join(stream->thread, NULL);
  discard(stream);
}

static int event_create(uint32_t device, RefrainEvent **made) {
  (void)device;
  *made = calloc(1, sizeof **made);
  return *made ? 0 : REFRAIN_OUT_OF_MEMORY;
}

static void event_destroy(RefrainEvent *event) { free(event); }

static int event_record(RefrainEvent *event, RefrainStream *stream) {
  pthread_mutex_lock(&stream->lock);
  *event = (RefrainEvent){stream, stream->queued};
  pthread_mutex_unlock(&stream->lock);
  return 0;
}

static int event_wait(RefrainEvent *event) {
  RefrainStream *stream = event->stream;
  pthread_mutex_lock(&stream->lock);
  while (stream->finished < event->count) pthread_cond_wait(&stream->changed, &stream->lock);
  pthread_mutex_unlock(&stream->lock);
  return 0;
}

static int copy(RefrainStream *stream, uint32_t direction, uint64_t to, uint64_t from, size_t bytes) {
  if (direction != REFRAIN_DEVICE_TO_HOST) to ^= DISGUISE;
  if (direction != REFRAIN_HOST_TO_DEVICE) from ^= DISGUISE;
  pthread_mutex_lock(&stream->lock);
  while (stream->queued - stream->finished == QUEUED) pthread_cond_wait(&stream->changed, &stream->lock);
  stream->ring[stream->queued++ % QUEUED] = (Copy){(void *)(uintptr_t)to, (const void *)(uintptr_t)from, bytes};
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&stream->lock);
  return 0;
}

const RefrainPlugin *refrain_plugin(uint32_t newest_version) {
  (void)newest_version;
  static const RefrainPlugin table = {
      .version = REFRAIN_PLUGIN_VERSION,
      .flags = FLAGS,
      .name = NAME,
      .description = "host memory, with a thread for each stream",
      .status_text = status_text,
      .device_count = device_count,
      .capacity = capacity,
      .allocate = allocate,
      .release = release,
      .stream_create = stream_create,
      .stream_destroy = stream_destroy,
      .event_create = event_create,
      .event_destroy = event_destroy,
      .event_record = event_record,
      .event_wait = event_wait,
      .copy = copy,
  };
  return &table;
}
