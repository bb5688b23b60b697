"""Under gevent, a `threading.Thread` is a greenlet, and a worker in one would never yield."""

from tests.support import run_python


def test_workers_are_native_threads_even_if_python_s_are_patched():
    code = """
        import _thread, threading

        def green(*arguments, **options):
            raise AssertionError("a worker was started as a greenlet")

        _thread.start_new_thread = threading.Thread.start = green
        import numpy as np, placeops
        placeops.set_num_threads(2)
        out = placeops.run_op("softmax", np.zeros((256, 4096), np.float32))
        print((out == 2**-12).all(), [each.name for each in threading.enumerate()][1:])
    """
    assert run_python(code) == "True ['placeops-cpu']"
