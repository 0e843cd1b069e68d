"""Runs programs on counting tables, each in a process of its own that really ends as the program says.

`python -m tests.storage.programs` reads a JSON line for each: the directory, the calls and the ending.
"""

import json
import os
import signal
import sys

from tests.store.counting import count, make, step


def play(emb, directory, calls):
    """Returns the count at the start and after each call. Checkpoints are given by id, and hold their count."""
    counts = [count(emb)]
    for name, *arguments in calls:
        if name == "step":
            step(emb)
        elif name == "checkpoint":
            emb.checkpoint(b"%d" % counts[-1], keep=arguments[0])
        elif name == "state_dict":
            state = emb.state_dict()
        elif name == "load_state_dict":
            emb.load_state_dict(state)
        elif name in ("save", "load"):
            getattr(emb, name)(os.path.join(directory, "copy"))
        elif name == "restore":
            extra = emb.restore(*arguments)
            assert extra is None or int(extra) == count(emb)
        else:
            getattr(emb, name)(*arguments)
        counts.append(count(emb))
    return counts, emb.checkpoints()


def run(directory, calls, ending):
    global emb
    emb = make(os.path.join(directory, "tables"))
    print(json.dumps(play(emb, directory, calls)), flush=True)
    if ending == "close":
        emb.close()
    elif ending == "drop":
        del emb
    elif ending == "exit":
        sys.exit()
    elif ending == "exception":
        sys.stderr = None
        raise ZeroDivisionError
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    make(None).close()  # so that the children need not import it
    for line in sys.stdin:
        if child := os.fork():
            os.waitpid(child, 0)
            print("ended", flush=True)
        else:
            run(*json.loads(line))
