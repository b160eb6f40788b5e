"""Two published policies that L1's could have been, with their papers' usual settings."""

from collections import OrderedDict, deque

from pannier_sidecar.tools.simulate import Trace


def s3_fifo_hit_ratio(trace: Trace, entries: int) -> float:
    small: deque[int] = deque()
    main: deque[int] = deque()
    ghosts: OrderedDict[int, bool] = OrderedDict()
    credit: dict[int, int] = {}
    hits = 0
    for key in trace.reads:
        if key in credit:
            credit[key] = min(credit[key] + 1, 3)
            hits += 1
            continue
        queue = main if ghosts.pop(key, False) else small
        while len(credit) >= entries:
            from_small = len(small) > entries // 10 or not main
            oldest = (small if from_small else main).popleft()
            if credit[oldest] > (1 if from_small else 0):
                credit[oldest] = 0 if from_small else credit[oldest] - 1
                main.append(oldest)
                continue
            del credit[oldest]
            if from_small:
                ghosts[oldest] = True
                if len(ghosts) > 0.9 * entries:
                    ghosts.popitem(last=False)
        credit[key] = 0
        queue.append(key)
    return hits / len(trace.reads)


def lirs_hit_ratio(trace: Trace, entries: int) -> float:
    """The stack is unbounded, and stands here as the time of each key's last read."""
    lir: OrderedDict[int, None] = OrderedDict()
    hir: OrderedDict[int, bool] = OrderedDict()
    read_at = [-1] * len(trace.keys)
    hir_size = max(1, entries // 100)
    hits = 0
    for now, key in enumerate(trace.reads):
        if key in lir:
            lir.move_to_end(key)
            hits += 1
        elif len(lir) < entries - hir_size:
            lir[key] = None
        else:
            hits += hir.pop(key, False)
            if read_at[key] > read_at[next(iter(lir))]:
                hir[lir.popitem(last=False)[0]] = True
                lir[key] = None
            else:
                hir[key] = True
            if len(hir) > hir_size:
                hir.popitem(last=False)
        read_at[key] = now
    return hits / len(trace.reads)
