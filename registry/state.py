"""The lock that guards the registry's tables, and the cache that a change to them empties."""

import os
import threading
from collections.abc import Hashable
from typing import Any

lock = threading.RLock()

# Held across a fork, so that the child never inherits a half-made registration.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class PlanCache:
    """Call signature to plan, with the oldest dropped first. Readers take no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.plans: dict[Hashable, Any] = {}
        self.generation = 0

    def store(self, signature: Hashable, plan: Any, generation: int) -> None:
        """Keep a plan, unless a registration overtook it while it was being made."""
        with lock:
            if generation == self.generation:
                if len(self.plans) >= self.capacity:
                    del self.plans[next(iter(self.plans))]
                self.plans[signature] = plan

    def invalidate(self) -> None:
        with lock:
            self.generation += 1
            self.plans.clear()


plan_cache = PlanCache(capacity=4096)


def forget_plans() -> None:
    """Plan every signature afresh. A back end calls this when a setting changes its staging."""
    plan_cache.invalidate()
