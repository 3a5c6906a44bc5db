// NCCL, which moves nothing and never waits for a peer. The log has what a real one would need the ranks to agree on.
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "null_driver.h"

struct ncclComm {
    unsigned long long id;  // the start of the unique id, which all its ranks have been given
    int size, rank;
};

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    *comm = malloc(sizeof **comm);
    **comm = (struct ncclComm){.size = size, .rank = rank};
    memcpy(&(*comm)->id, &id, sizeof(*comm)->id);
    log_call("communicator\t%s\n", getenv("NCCL_ALGO") ?: "");
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) ANSWER(*size = comm->size)
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) ANSWER(*rank = comm->rank)
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *status) ANSWER(*status = ncclSuccess)

// `detail` is the reduction, the root or the peer, where the operation has one.
static ncclResult_t collective(ncclComm_t comm, const char *name, size_t count, ncclDataType_t type, int detail,
                               cudaStream_t stream) {
    note_launch_on(stream);
    log_call("nccl\t%llx\t%d\t%d\t%s\t%zu\t%d\t%d\n", comm->id, comm->size, comm->rank, name, count, type, detail);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, "all_reduce", count, type, reduction, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, "reduce_scatter", count, type, reduction, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective(comm, "all_gather", count, type, 0, stream);
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    return collective(comm, "all_to_all", count, type, 0, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return collective(comm, "broadcast", count, type, root, stream);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, "broadcast", count, type, root, stream);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, "reduce", count, type, root, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return collective(comm, "send", count, type, peer, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, "recv", count, type, peer, stream);
}
