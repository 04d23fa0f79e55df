"""An all-reduce into a buffer, through our shared memory and through Open MPI. mpirun starts it."""

import functools
import os

import torch
import torch.distributed as dist
from mpi4py import MPI

import shardwright as sw
from timing import interleave, say

SIZES = (4, 1 << 10, 64 << 10, 1 << 20, 4 << 20, 16 << 20)
ROUNDS = 41


def main() -> None:
    world = MPI.COMM_WORLD
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = (
        None if world.rank else dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    )
    port = world.bcast(store and store.port)
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    mesh = sw.init_device_mesh("cpu", (world.size,))._handle
    say(MPI.Get_library_version().partition(",")[0])
    say(f"{'bytes':>10}{'MPI, us':>10}{'in place':>10}{'ours':>10}{'over the faster':>17}")
    for size in SIZES:
        ours, term, total = (torch.zeros(size // 4) for _ in range(3))
        rivals = {
            "apart": functools.partial(world.Allreduce, term.numpy(), total.numpy()),
            "in place": functools.partial(world.Allreduce, MPI.IN_PLACE, total.numpy()),
            "ours": functools.partial(mesh.sum_in_place, ours),
        }
        seconds = list(interleave(rivals, ROUNDS, min(max((16 << 20) // size, 4), 2000)).values())
        times = "".join(f"{1e6 * own:>10.1f}" for own in seconds)
        say(f"{size:>10}{times}{seconds[2] / min(seconds[:2]):>16.2f}x")
        mesh.sum_in_place(ours.fill_(world.rank + 1))
        assert (ours == world.size * (world.size + 1) / 2).all()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
