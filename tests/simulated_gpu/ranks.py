"""Two ranks on the simulated NCCL, each a process: ranks.py SCENARIO."""

import ctypes
import os
import sys

from client import Gpu, Library

FLOAT32, FLOAT64, SUM = 7, 8, 0
COUNT = 70_000  # more than the ranks exchange at a time


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_char * 128)]


def run_rank(scenario, rank, nccl, unique_id, pipe):
    gpu = Gpu(device=0 if scenario == "one_gpu" else rank)
    communicator = nccl.make("ncclCommInitRank", 2, unique_id, rank)
    x, y = gpu.upload([i + rank for i in range(COUNT)]), gpu.upload([0.1 + rank], "d")
    if scenario == "unwritten":
        x = gpu.empty(4 * COUNT)
    nccl.ncclAllReduce(y, y, 1, FLOAT64, SUM, communicator, gpu.stream)

    captures = scenario != "one_captures" or rank == 0
    if captures:
        gpu.begin_capture()
    count = COUNT - (rank if scenario == "counts" else 0)
    nccl.ncclAllReduce(x, x, count, FLOAT32, SUM, communicator, gpu.stream)
    if captures:
        graph = gpu.end_capture()
        gpu.cuGraphLaunch(graph, gpu.stream)
        gpu.cuGraphLaunch(graph, gpu.stream)

    # Rank 1 does not wait for its GPU until rank 0 has its sums.
    if rank == 1:
        os.close(pipe[1])
        os.read(pipe[0], 1)
    assert gpu.download(x, COUNT) == [4 * i + 2 for i in range(COUNT)]
    assert gpu.download(y, 1, "d") == [0.1 + 1.1]
    if rank == 0:
        os.close(pipe[1])
    nccl.ncclCommDestroy(communicator)


def main(scenario):
    nccl, unique_id, pipe = Library("libnccl.so.2"), UniqueId(), os.pipe()
    nccl.ncclGetUniqueId(ctypes.byref(unique_id))
    if scenario == "broken_link":
        os.environ["SIMULATED_GPU_LINK_BREAKS_AFTER"] = "1"
    child = os.fork()
    run_rank(scenario, 0 if child else 1, nccl, unique_id, pipe)
    assert not child or os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    main(sys.argv[1])
