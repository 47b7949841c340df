"""Read which gang a pod belongs to, and what that gang needs, in any dialect.

`members` reads a pod alone. `pod_groups` and `owners` read the objects of the `kinds` that say the
rest, and `resolution` joins the two. `admission` has the webhook's rules, which `plan` applies too.
"""

from gpuallot.dialects.gangs.kinds import read_groups
from gpuallot.dialects.gangs.members import declared_seconds, member_of, queue_name
from gpuallot.dialects.gangs.resolution import resolve

__all__ = ["declared_seconds", "member_of", "queue_name", "read_groups", "resolve"]
