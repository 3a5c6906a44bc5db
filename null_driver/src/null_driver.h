// What the parts of the null driver share. Every entry point is declared by NVIDIA's own headers, so the compiler
// checks its signature. One that these files do not define gets a generated body that returns success.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

// The limits of an H100 SXM.
enum {
    MULTIPROCESSORS = 132,
    MAX_THREADS_PER_BLOCK = 1024,
    MAX_GRID_YZ = 65535,
    MAX_SHARED_BYTES = 232448,  // of a block that opts in
};
#define DEVICE_NAME "NVIDIA H100 80GB HBM3"
#define DEVICE_BYTES (81079ull << 20)

// The body of an entry point that does one thing, such as writing its result, and succeeds.
#define ANSWER(statement) { statement; return 0; }

// Give a new opaque handle, for a stream, an event or a library's descriptor.
void *new_handle(void);

// Keep a status for cudaGetLastError, and give it back.
int remember_error(int status);

int current_device(void);
int installed_devices(void);
bool is_device_memory(const void *address);

// Append a line of tab-separated fields to the log, if one is open. calls.py reads it.
void log_call(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Tell the listener, if there is one, that the host waits for the device.
void note_sync(void);

// The calls of the graph that this thread is capturing, or NULL.
FILE *captured_calls(void);

// Invalidate this thread's capture, if it has one, and name the reason.
void forbid_in_capture(const char *what);

// Check that a launch under capture is on one of the capture's streams.
void note_launch_on(void *stream);
