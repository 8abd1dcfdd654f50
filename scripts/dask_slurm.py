"""Convert a recipe on dask workers that run as SLURM jobs. It needs dask-jobqueue."""

import argparse

from dask_jobqueue import SLURMCluster
from distributed import Client

import chunkify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("--jobs", type=int, default=4)
parser.add_argument("--cores", type=int, default=4, help="for each job")
parser.add_argument("--memory", default="8GB", help="for each job")
parser.add_argument("--walltime", default="01:00:00")
parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
options = parser.parse_args()

cluster = SLURMCluster(
    cores=options.cores,
    processes=options.cores,
    memory=options.memory,
    walltime=options.walltime,
    interface=options.interface,
    scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--no-dashboard"],
)
with cluster, Client(cluster) as client:
    cluster.scale(jobs=options.jobs)
    print(chunkify.convert(config=options.recipe, scheduler=client))
