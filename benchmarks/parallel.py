"""Runs a benchmark's jobs in worker processes, each with its own log."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stdout

import torch
from joblib import cpu_count

from benchmarks.tasks import DATASETS, Task
from nnunet_mlm.runtime.allocator import reuse_freed_memory


def add_job_arguments(parser, task_names, method_names):
    parser.add_argument("--tasks", nargs="+", choices=DATASETS, default=task_names)
    parser.add_argument("--methods", nargs="+", choices=method_names, default=method_names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--jobs", type=int, default=1, help="parallel runs; 0 only stores the tables")


def _initialize_worker(thread_count):
    torch.set_num_threads(thread_count)
    reuse_freed_memory()


def _run_job(function, args, task_name, method_name, seed):
    start_time, log_path = time.monotonic(), args.out / task_name / f"{method_name}-{seed}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a") as log, redirect_stdout(log):
        function(Task.create(task_name, args.data, args.out), method_name, seed)
    print(f"{task_name} {method_name} seed {seed}: {time.monotonic() - start_time:.0f} s", flush=True)


def run_jobs(function, args, is_applicable):
    """Call `function(task, method name, seed)` for each selected job. It skips finished ones."""
    jobs = [
        (task, method, seed)
        for seed in args.seeds
        for method in args.methods
        for task in args.tasks
        if is_applicable(task, method, seed)
    ]
    if args.jobs:
        thread_count = min(max(1, cpu_count() // args.jobs), torch.get_num_threads())
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.jobs, context, _initialize_worker, (thread_count,)) as pool:
            for future in as_completed([pool.submit(_run_job, function, args, *job) for job in jobs]):
                future.result()
