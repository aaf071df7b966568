"""The released path of `pymoe.expert_timing`."""

from pymoe.planning.expert_timing import MOST_BYTES, build_block, set_threads, time_block

__all__ = ["MOST_BYTES", "build_block", "set_threads", "time_block"]
