/* The stand-in for libnccl.so.2. Its ranks are processes on one machine that meet in shared memory.
 */
#include "tests/simulated_gpu/driver/collective.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PART_BYTES = 256 << 10, PATIENCE_SECONDS = 120 };

/* What one rank shows the others. */
typedef struct {
    atomic_uint_fast64_t meetings; /* that it has come to */
    int process, device;
    size_t count, element_bytes;
    bool is_captured;
    _Alignas(64) char part[PART_BYTES];
} Seat;

typedef struct ncclComm {
    CUcontext context;
    int rank, rank_count;
    Seat *seats;
    pthread_t watcher;
    atomic_bool closes;
} Communicator;

static void meet(const Communicator *comm) {
    uint64_t meeting = ++comm->seats[comm->rank].meetings;
    time_t start = time(NULL);
    for (int rank = 0; rank < comm->rank_count; rank++)
        while (comm->seats[rank].meetings < meeting) {
            if (time(NULL) - start > PATIENCE_SECONDS)
                FAULT("rank %d would wait for rank %d forever", comm->rank, rank);
            usleep(50);
        }
}

/* Work is put off until the host waits for it, but another rank's wait must count as well. */
static void *watch(void *communicator) {
    const Communicator *comm = communicator;
    while (!comm->closes) {
        bool is_awaited = false;
        for (int rank = 0; rank < comm->rank_count; rank++)
            is_awaited |= comm->seats[rank].meetings > comm->seats[comm->rank].meetings;
        if (!is_awaited || !simulated_gpu_run_collective())
            usleep(2000);
    }
    return NULL;
}

static void add_parts(const Communicator *comm, char *to, size_t bytes, size_t element_bytes) {
    memcpy(to, comm->seats[0].part, bytes);
    for (int rank = 1; rank < comm->rank_count; rank++)
        for (size_t i = 0; i < bytes / element_bytes; i++)
            if (element_bytes == sizeof(float))
                ((float *)to)[i] += ((const float *)comm->seats[rank].part)[i];
            else
                ((double *)to)[i] += ((const double *)comm->seats[rank].part)[i];
}

static void sum_over_ranks(const Collective *sum, char *to, const char *from) {
    const Communicator *comm = sum->communicator;
    Seat *own = &comm->seats[comm->rank];
    own->count = sum->count;
    own->element_bytes = sum->element_bytes;
    own->is_captured = sum->is_captured;
    for (size_t done = 0, total = sum->count * sum->element_bytes; done < total;
         done += PART_BYTES) {
        size_t bytes = MIN(total - done, PART_BYTES);
        memcpy(own->part, from + done, bytes);
        meet(comm);
        for (const Seat *seat = comm->seats; seat < comm->seats + comm->rank_count; seat++) {
            if (seat->count != own->count || seat->element_bytes != own->element_bytes)
                FAULT("the ranks differ in the count or the type");
            if (seat->is_captured != own->is_captured)
                FAULT("one rank captured it, and another did not");
        }
        add_parts(comm, to + done, bytes, sum->element_bytes);
        meet(comm);
    }
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess        ? "no error"
           : result == ncclInvalidUsage ? "invalid usage"
           : result == ncclRemoteError  ? "remote process exited or there was a network error"
                                        : "unhandled cuda error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/simulated-nccl-%d-%ld-%ld", getpid(), now.tv_sec,
             now.tv_nsec);
    return ncclSuccess;
}

static size_t seats_size(const Communicator *comm) {
    return (size_t)comm->rank_count * sizeof(Seat);
}

/* False if two ranks have one GPU. */
static bool take_seat(Communicator *comm, const char *name) {
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, (off_t)seats_size(comm)) != 0)
        FAULT("ncclCommInitRank: cannot open shared memory; did ncclGetUniqueId make the id?");
    comm->seats = mmap(NULL, seats_size(comm), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (comm->seats == MAP_FAILED)
        FAULT("the host is out of memory");
    comm->seats[comm->rank].process = getpid();
    comm->seats[comm->rank].device = comm->context->index;
    meet(comm);
    shm_unlink(name);
    bool are_apart = true;
    for (int i = 0; i < comm->rank_count; i++)
        for (int j = 0; j < i; j++) {
            if (comm->seats[i].process == comm->seats[j].process)
                FAULT("ncclCommInitRank: two ranks in one process can deadlock with graphs");
            are_apart &= comm->seats[i].device != comm->seats[j].device;
        }
    return are_apart;
}

static void release(Communicator *comm) {
    munmap(comm->seats, seats_size(comm));
    free(comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int rank_count, ncclUniqueId id, int rank) {
    if (rank < 0 || rank >= rank_count)
        FAULT("%s: there is no rank %d of %d", __func__, rank, rank_count);
    CUcontext context;
    if (simulated_gpu_open_rank(__func__, &context) != CUDA_SUCCESS)
        return ncclUnhandledCudaError;
    Communicator *comm = malloc(sizeof *comm);
    if (!comm)
        FAULT("the host is out of memory");
    *comm = (Communicator){.context = context, .rank = rank, .rank_count = rank_count};
    if (!take_seat(comm, id.internal)) {
        release(comm);
        return ncclInvalidUsage;
    }
    if (pthread_create(&comm->watcher, NULL, watch, comm) != 0)
        FAULT("the host cannot start a thread");
    *made = comm;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    comm->closes = true;
    pthread_join(comm->watcher, NULL);
    while (simulated_gpu_run_collective())
        ;
    release(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    simulated_gpu_abort_collectives(__func__);
    return ncclCommDestroy(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    bool is_broken;
    if (!comm || simulated_gpu_check_link(__func__, &is_broken) != CUDA_SUCCESS)
        return ncclUnhandledCudaError;
    *state = is_broken ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    if (operation != ncclSum || (type != ncclFloat32 && type != ncclFloat64))
        FAULT("%s: only sums of floats and of doubles are simulated", __func__);
    Collective sum = {.context = comm->context,
                      .to = (uintptr_t)to,
                      .from = (uintptr_t)from,
                      .count = count,
                      .element_bytes = type == ncclFloat32 ? sizeof(float) : sizeof(double),
                      .communicator = comm,
                      .exchange = sum_over_ranks};
    bool is_queued = simulated_gpu_submit_collective(__func__, sum, stream) == CUDA_SUCCESS;
    return is_queued ? ncclSuccess : ncclUnhandledCudaError;
}
