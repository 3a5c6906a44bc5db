// Stream capture and graphs. A graph is the log of its calls, which each launch of it repeats.
//
// A capture is held to the rules of the CUDA programming guide: another stream joins it by waiting for one of its
// events, and the first stream must have waited for that one's work by the end. The capturing thread must not wait for
// the device, touch the default stream or copy pageable memory. One rule is stricter than CUDA's, which would run such
// work once and leave it out of the graph: that thread must not launch on a stream outside the capture.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "null_driver.h"

enum { MAX_STREAMS = 32, MAX_EVENTS = 4096 };

typedef struct {
    unsigned done[MAX_STREAMS];  // a vector clock: how many of each stream's launches come before this point
} Clock;

struct CUgraph_st {
    char *calls;
    size_t length;
};

// Only one thread captures at a time, and no other changes this meanwhile.
static struct {
    unsigned long long id;
    cudaGraph_t graph;
    FILE *calls;
    const char *broken_rule;
    int stream_count, event_count;
    cudaStream_t streams[MAX_STREAMS];  // the first began the capture
    Clock of_stream[MAX_STREAMS];
    cudaEvent_t events[MAX_EVENTS];
    Clock of_event[MAX_EVENTS];
} capture;
static _Thread_local bool is_capturing_thread;
static _Thread_local enum cudaStreamCaptureMode thread_mode;  // torch relaxes it around its own allocations

static int stream_index(void *stream) {
    for (int index = 0; index < capture.stream_count; index++)
        if (capture.streams[index] == stream) return index;
    return -1;
}

static int event_index(cudaEvent_t event) {
    for (int index = 0; index < capture.event_count; index++)
        if (capture.events[index] == event) return index;
    return -1;
}

FILE *captured_calls(void) { return is_capturing_thread ? capture.calls : NULL; }

void forbid_in_capture(const char *what) {
    bool is_relaxed = thread_mode == cudaStreamCaptureModeRelaxed;
    if (is_capturing_thread && !is_relaxed && !capture.broken_rule) capture.broken_rule = what;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return cudaSuccess;
}

void note_launch_on(void *stream) {
    if (!is_capturing_thread) return;
    int index = stream_index(stream);
    if (index < 0) forbid_in_capture("a launch on a stream outside the capture");
    else capture.of_stream[index].done[index]++;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (!stream || capture.stream_count) return remember_error(cudaErrorStreamCaptureUnsupported);
    capture.id++;
    capture.graph = calloc(1, sizeof *capture.graph);
    capture.calls = open_memstream(&capture.graph->calls, &capture.graph->length);
    capture.broken_rule = NULL;
    capture.streams[0] = stream;
    capture.of_stream[0] = (Clock){0};
    capture.stream_count = 1;
    is_capturing_thread = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!is_capturing_thread || stream_index(stream)) return remember_error(cudaErrorStreamCaptureWrongThread);
    for (int index = 1; index < capture.stream_count; index++)
        if (capture.of_stream[0].done[index] < capture.of_stream[index].done[index])
            forbid_in_capture("work on another stream that was never waited for");
    fclose(capture.calls);
    capture.stream_count = capture.event_count = 0;
    is_capturing_thread = false;
    *graph = capture.graph;
    if (!capture.broken_rule) return cudaSuccess;
    fprintf(stderr, "null driver: the capture is invalid because of %s\n", capture.broken_rule);
    return remember_error(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    int source = is_capturing_thread ? stream_index(stream) : -1, index = event_index(event);
    if (source < 0) {
        if (is_capturing_thread && index >= 0) capture.events[index] = NULL;
        return cudaSuccess;
    }
    if (index < 0) index = capture.event_count++;
    if (index == MAX_EVENTS) abort();
    capture.events[index] = event;
    capture.of_event[index] = capture.of_stream[source];
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (!is_capturing_thread) return cudaSuccess;
    int waiting = stream_index(stream), source = event_index(event);
    if (source < 0) {
        if (waiting >= 0) forbid_in_capture("a wait for an event from outside the capture");
        return cudaSuccess;
    }
    if (!stream) forbid_in_capture("the default stream's wait for captured work");
    if (waiting < 0) {
        if ((waiting = capture.stream_count++) == MAX_STREAMS) abort();
        capture.streams[waiting] = stream;
        capture.of_stream[waiting] = (Clock){0};
    }
    unsigned *known = capture.of_stream[waiting].done, *awaited = capture.of_event[source].done;
    for (int index = 0; index < MAX_STREAMS; index++)
        if (known[index] < awaited[index]) known[index] = awaited[index];
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    ANSWER(*status = stream_index(stream) < 0 ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusActive)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) ANSWER(*count = 1)

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags)
    ANSWER(*executable = (cudaGraphExec_t)graph)

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
    ANSWER(log_call("launch\tgraph\n%s", ((cudaGraph_t)executable)->calls))
