"""Workers on a Ray cluster, for `ringfeed serve --ray`.

event loop ── RayPool ── one Courier thread for each worker ══ Ray ══ Actor ── Worker.do

Only the event loop's process imports Ray, which starts threads: the supervisor must have none.
"""

from ringfeed_server.raypool.pool import ray_pool

__all__ = ["ray_pool"]
