"""How long training's queued work goes on hurting requests after a pause."""

import math
from collections import defaultdict, deque
from itertools import accumulate, chain
from statistics import median

AT_ONCE_S = 0.004  # a pause this near to a request's start was made for it
_FEWEST = 3
_EARLY_BINS = 5  # a server that is rarely idle seldom starts a request just as a pause begins


class Relief:
    """Sorts service times by how long training had been paused when the service began."""

    def __init__(self) -> None:
        self._by_age: defaultdict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=31)
        )
        self._settled: deque[float] = deque(maxlen=63)
        self._expected_s = 0.0
        self._fresh = False
        self.quiet_s: float | None = None  # a request's service time without training
        self.cost_s: float | None = None  # what queued training adds to that
        self.relief_s: float | None = None

    @property
    def settled_s(self) -> float:
        """A pause this old shows the server's own speed."""
        return max(1.0, 1.5 * self._expected_s)

    @property
    def delay_s(self) -> float | None:
        """What the server loses in all before relief comes."""
        if self.quiet_s is None or self.cost_s is None or self.relief_s is None:
            return None
        return self.cost_s and max(1, self.relief_s / (self.quiet_s + self.cost_s)) * self.cost_s

    @property
    def knows_quiet(self) -> bool:
        return len(self._settled) >= _FEWEST

    def forget_quiet(self) -> None:
        """The figures stand until new samples replace them."""
        self._settled.clear()

    def add(self, age_s: float, service_s: float) -> None:
        self._fresh = True
        if age_s >= self.settled_s:
            self._settled.append(service_s)
        else:  # by doublings, so that common ages don't push out rare ones
            self._by_age[int(age_s / AT_ONCE_S).bit_length()].append((age_s, service_s))

    def rescale(self, stretch: float) -> None:
        """Training's threads have changed, so its queue takes about `stretch` times as long."""
        self._expected_s *= stretch
        self._by_age.clear()
        self.relief_s = self.cost_s = None

    def update(self) -> None:
        if not self._fresh or not self.knows_quiet:
            return
        self._fresh = False
        quiet_s = self.quiet_s = median(self._settled)
        early = (self._by_age[index] for index in range(_EARLY_BINS))
        if not (first := next((pairs for pairs in early if len(pairs) >= _FEWEST), None)):
            return
        cost_s = median(service_s for _, service_s in first) - quiet_s
        scatter_s = median(abs(service_s - quiet_s) for service_s in self._settled)
        chance_s = 4 * scatter_s * math.sqrt(1 / len(first) + 1 / len(self._settled))
        if cost_s <= max(chance_s, 1e-6):
            self.cost_s = self.relief_s = 0.0
            return
        # Relief comes at the age that best parts the slowed requests from the rest.
        samples = sorted(chain.from_iterable(self._by_age.values()))
        votes = accumulate(1 if s - quiet_s > cost_s / 2 else -1 for _, s in samples)
        _, (age_s, _) = max(zip(votes, samples, strict=True))
        self.cost_s, self.relief_s = cost_s, age_s + cost_s
        self._expected_s = max(self._expected_s, self.relief_s)
