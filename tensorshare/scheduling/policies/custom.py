"""Supports a user's own policy: a function from a view to a plan, or an object with such a `decide`."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tensorshare.core.arguments import check_positive
from tensorshare.core.errors import InputError, PolicyError
from tensorshare.core.scheduling import ClusterView, Placement, Plan, Policy, check_plan
from tensorshare.scheduling.policies import POLICIES

DEADLINE_S = 20.0  # In a lab, a user's policy has this long for a decision, unless it has a `deadline_s`.


def name_of(policy: object, also: tuple[str, ...] = ()) -> str:
    """Return the name under which a policy is shown. `also` has further names that count as built in.

    Raises:
        InputError: If `policy` is neither a known name nor a user's policy.
    """
    if isinstance(policy, str) and policy in (*POLICIES, *also):
        return policy
    if isinstance(policy, type):
        raise InputError(f"Give an instance of the policy, as in policy={policy.__name__}().")
    if isinstance(policy, str) or not callable(getattr(policy, "decide", policy)):
        raise InputError(
            f"Unknown policy {policy!r}. Choose from: {', '.join([*POLICIES, *also])}, "
            "or give a function from a view to a plan."
        )
    name = str(getattr(policy, "__name__", type(policy).__name__))
    return f"{name} (own)" if name in (*POLICIES, *also) else name


def policy_of(policy: Any) -> Policy:
    """Return the policy for a name or a user's object. A built-in one is made anew, since it has state."""
    return POLICIES[policy]() if isinstance(policy, str) else Custom(policy)


def packed(policy: Any) -> bytes:
    """Pickle a user's policy for the supervisor, or raise InputError if that fails.

    The policy is pickled by value, since the supervisor may be unable to import its module.
    """
    import cloudpickle

    check_positive(deadline_s=getattr(policy, "deadline_s", DEADLINE_S))
    module = sys.modules.get(getattr(policy, "__module__", None) or "")
    try:
        with ExitStack() as stack:
            if module and module.__name__.partition(".")[0] not in ("tensorshare", *sys.stdlib_module_names):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return bytes(cloudpickle.dumps(policy))
    except Exception as error:
        raise InputError(f"The policy {name_of(policy)} cannot be sent to the supervisor: {error}") from error


class Custom:
    """A wrapper round a user's policy that checks its plans, and turns its failures into PolicyError."""

    def __init__(self, policy: Any) -> None:
        self.name, self._decide = name_of(policy), getattr(policy, "decide", policy)
        self.deadline_s = float(getattr(policy, "deadline_s", DEADLINE_S))

    def decide(self, view: ClusterView) -> Plan:
        """Return the user's plan. Raise PolicyError if the policy fails, or plans what cannot be done."""
        try:
            plan = self._decide(view)
        except (Exception, SystemExit) as error:
            raise PolicyError(f"The policy {self.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(plan, Mapping) or not all(isinstance(to, Placement) for to in plan.values()):
            raise PolicyError(
                f"The policy {self.name} must return {{job.id: ts.Placement(...)}}, not {plan!r}."
            )
        check_plan(plan, view)
        return dict(plan)
