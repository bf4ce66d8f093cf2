import itertools
import sys


def is_interrupted(work, path, line):
    """Presses Ctrl-C after so many lines in files with that `path`, if the work has so many."""
    counter = itertools.count()

    def trace(frame, event, _):
        if path not in frame.f_code.co_filename:
            return None
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
