/* The transport, over MPI 3. It is not in the runtime's archive: see runtime/transport.h. */
#include "runtime/transport.h"

#include <mpi.h>
#include <stdlib.h>

/* MPI counts in an int, so anything longer goes in pieces. */
enum { MOST_ITEMS = 1 << 28, MOST_REQUESTS = 256 };

struct MlrtLink {
    int rank;
    MPI_Comm machine;
    int request_count;
    MPI_Request requests[MOST_REQUESTS];
    MPI_Status statuses[MOST_REQUESTS];
};

static void abort_all(int status) {
    MPI_Abort(MPI_COMM_WORLD, status);
}

static MlrtLink *open_link(MlrtPlace *place, bool *has_one_thread) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    *has_one_thread = provided < MPI_THREAD_FUNNELED;
    MlrtLink *link = calloc(1, sizeof *link);
    if (!link) {
        abort_all(1);
        return NULL;
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &place->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place->count);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &link->machine);
    MPI_Comm_rank(link->machine, &place->local_rank);
    MPI_Comm_size(link->machine, &place->local_count);
    link->rank = place->rank;
    return link;
}

static void close_link(MlrtLink *link) {
    MPI_Comm_free(&link->machine);
    free(link);
    /* A launcher ends every rank once one has left with a failure, so none leaves early. */
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}

static void combine(double *values, int count, MlrtCombination combination) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE,
                  combination == MLRT_SUM ? MPI_SUM : MPI_MAX, MPI_COMM_WORLD);
}

static void broadcast(void *data, int bytes, int root) {
    MPI_Bcast(data, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
}

static void unite_locally(MlrtLink *link, void *bits, int bytes) {
    MPI_Allreduce(MPI_IN_PLACE, bits, bytes, MPI_BYTE, MPI_BOR, link->machine);
}

static int piece_at(int64_t done, int64_t count) {
    return count - done < MOST_ITEMS ? (int)(count - done) : MOST_ITEMS;
}

static void finish_sums(MlrtLink *link) {
    MPI_Waitall(link->request_count, link->requests, link->statuses);
    link->request_count = 0;
}

static void start_sum(MlrtLink *link, void *data, int64_t count, bool is_double) {
    int64_t width = is_double ? sizeof(double) : sizeof(float);
    for (int64_t done = 0; done < count; done += MOST_ITEMS) {
        if (link->request_count == MOST_REQUESTS)
            finish_sums(link);
        MPI_Iallreduce(MPI_IN_PLACE, (char *)data + done * width, piece_at(done, count),
                       is_double ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                       &link->requests[link->request_count++]);
    }
}

/* Most MPI libraries move data only inside a call. */
static void advance_sums(MlrtLink *link) {
    int are_done = 0;
    if (link->request_count > 0)
        MPI_Testall(link->request_count, link->requests, &are_done, link->statuses);
    if (are_done)
        link->request_count = 0;
}

static void pass_to_leader(MlrtLink *link, void *data, int64_t bytes, int from) {
    for (int64_t done = 0; done < bytes; done += MOST_ITEMS) {
        char *piece = (char *)data + done;
        if (link->rank == from)
            MPI_Send(piece, piece_at(done, bytes), MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(piece, piece_at(done, bytes), MPI_BYTE, from, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
    }
}

const MlrtTransport mlrt_mpi_transport = {
    .open = open_link,
    .close = close_link,
    .abort = abort_all,
    .combine = combine,
    .broadcast = broadcast,
    .unite_locally = unite_locally,
    .start_sum = start_sum,
    .advance_sums = advance_sums,
    .finish_sums = finish_sums,
    .pass_to_leader = pass_to_leader,
};
