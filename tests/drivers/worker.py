"""Runs on one GPU's driver, and compiles the kernels that its parent sends, until one of them crashes it."""

import signal
import sys
import time
from multiprocessing.connection import Connection

from pumice.runtime.errors import DeviceError
from pumice.runtime.vulkan import pipelines
from pumice.runtime.vulkan.context import DeviceContext, Handles
from pumice.runtime.vulkan.instance import shared_instance, validation_messages


def take_messages():
    messages, validation_messages[:] = validation_messages[:], []
    return messages


def compile_kernel(context, kernel):
    """Returns the fields of a Compilation.

    The pipeline is never destroyed. AMD's driver would free its 8 MiB of memory for code each time, and over the shim
    it runs out of addresses after doing so about 500 times.
    """
    statistics, failure, start = {}, None, time.process_time()
    try:
        if context.capabilities.has_statistics:
            (statistics,) = pipelines.statistics(context, [kernel])
        else:
            pipelines.create_pipelines(context, Handles(context), [kernel])
    except DeviceError as error:
        failure = str(error)
    seconds = time.process_time() - start
    return {"seconds": seconds, "statistics": statistics, "failure": failure, "messages": take_messages()}


def serve(parent, limit_seconds):
    instance = shared_instance()
    (info,) = instance.devices
    context = DeviceContext(instance, info)
    parent.send((context.capabilities.target, context.capabilities.quirks, take_messages()))
    while kernel := parent.recv():
        # SIGPROF ends a compiler that takes too long. It counts processor time, so a busy machine doesn't set it off.
        signal.setitimer(signal.ITIMER_PROF, limit_seconds)
        parent.send(compile_kernel(context, kernel))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
