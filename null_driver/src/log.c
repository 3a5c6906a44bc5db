// How Python watches the driver: a log of launches and collectives, and a callback for host-device syncs.
#include <stdarg.h>
#include <stdio.h>

#include "null_driver.h"

static FILE *log_file;
static void (*sync_listener)(void);

// Start a new log at `path`, or with NULL end the current one.
void null_driver_log_to(const char *path) {
    FILE *earlier = log_file;
    log_file = path ? fopen(path, "w") : NULL;
    if (log_file) setvbuf(log_file, NULL, _IOLBF, 0);  // a worker exits without flushing
    if (earlier) fclose(earlier);
}

void null_driver_on_sync(void (*listener)(void)) { sync_listener = listener; }

void log_call(const char *format, ...) {
    FILE *file = captured_calls() ?: log_file;
    if (!file) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
}

void note_sync(void) {
    forbid_in_capture("a host-device sync");
    if (sync_listener) sync_listener();
}
