"""Stand-ins for hosted services, made from what their providers document, over a real PostgreSQL.

Each gives a conninfo with a name like the provider's and a loopback `hostaddr`, so no name is looked up.
"""

from .endpoints import RdsProxy, neon, neon_pooled, supavisor
from .withholding import imitate_aurora, revoke

__all__ = ["RdsProxy", "imitate_aurora", "neon", "neon_pooled", "revoke", "supavisor"]
