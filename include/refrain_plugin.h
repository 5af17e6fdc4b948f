/* The interface between Refrain and a device plug-in. docs/plugins.md explains it.
 *
 * A plug-in is a shared library that exports `refrain_plugin`. Its functions may be called from any thread, and several
 * at once, but no two at once with the same stream or event. Each that returns an int gives 0 on success. */
#ifndef REFRAIN_PLUGIN_H
#define REFRAIN_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define REFRAIN_PLUGIN_VERSION 1

/* A flag: the host can load and store the devices' memory at its addresses. Refrain's CPU kernels then run on it. */
#define REFRAIN_HOST_ADDRESSABLE 1

/* The status of an `allocate` that found no room. Every other status but 0 is the plug-in's own. */
#define REFRAIN_OUT_OF_MEMORY 1

/* The directions of a copy. */
#define REFRAIN_HOST_TO_DEVICE 0
#define REFRAIN_DEVICE_TO_HOST 1
#define REFRAIN_DEVICE_TO_DEVICE 2

typedef struct RefrainStream RefrainStream;
typedef struct RefrainEvent RefrainEvent;

/* No pointer in it may be null. */
typedef struct RefrainPlugin {
  /* The REFRAIN_PLUGIN_VERSION that the plug-in was built with. It is the first field in every version. */
  uint32_t version;
  uint32_t flags;
  /* Devices are called `name:0`, `name:1` and so on. It is a lower-case letter, and up to 31 more, digits or `_`. */
  const char *name;
  /* For people to read, in UTF-8. */
  const char *description;

  /* A text that lives as long as the library. */
  const char *(*status_text)(int status);
  /* At most 1,024. */
  int (*device_count)(uint32_t *count);

  int (*capacity)(uint32_t device, size_t *free_bytes, size_t *total_bytes);
  /* `bytes` is not 0. The address is a multiple of 256, and Refrain adds offsets to it. */
  int (*allocate)(uint32_t device, size_t bytes, uint64_t *address);
  void (*release)(uint32_t device, uint64_t address, size_t bytes);

  /* A stream does its work in order. It is idle when it is destroyed. */
  int (*stream_create)(uint32_t device, RefrainStream **stream);
  void (*stream_destroy)(RefrainStream *stream);

  int (*event_create)(uint32_t device, RefrainEvent **event);
  void (*event_destroy)(RefrainEvent *event);
  /* Makes the event stand for the work that is on the stream now. */
  int (*event_record)(RefrainEvent *event, RefrainStream *stream);
  /* Waits for that work, and gives the status of the first copy in it that failed. */
  int (*event_wait)(RefrainEvent *event);

  /* Queues a copy of at least one byte, and need not wait for it. The ends do not overlap, and stay valid until an
   * event behind it has been waited for. A host end is ordinary memory, and device ends are on the stream's device. */
  int (*copy)(RefrainStream *stream, uint32_t direction, uint64_t to, uint64_t from, size_t bytes);
} RefrainPlugin;

/* Called once, with the newest version that this Refrain knows. The table lives as long as the library, which is never
 * unloaded. A plug-in that cannot work returns null. */
const RefrainPlugin *refrain_plugin(uint32_t newest_version);

#ifdef __cplusplus
}
#endif
#endif
