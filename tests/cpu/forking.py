"""Forks while another thread is in the middle of an import. For a new process."""

import os
import signal
import sys
import threading
import time


def fork_during_import(module, call):
    """The status of a child that makes the call too, whose result must have four axes."""
    parent, importing, forking = os.getpid(), threading.Event(), threading.Event()

    def on_event(event, arguments):
        if event == "import" and arguments[0] == module and os.getpid() == parent:
            import logging

            importing.set()
            forking.wait()
            time.sleep(0.2)  # in which the fork happens, unless it waits
            logging.getLogger(module)

    sys.addaudithook(on_event)
    threading.Thread(target=call, daemon=True).start()
    assert importing.wait(60)
    os.register_at_fork(before=forking.set)
    signal.alarm(60)
    if (child := os.fork()) == 0:
        signal.alarm(50)
        os._exit(call().ndim - 4)
    return os.waitpid(child, 0)[1]
