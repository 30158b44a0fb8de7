"""Restoring a torch optimizer in place. Its own `load_state_dict` would make a copy of the state,
and cast that to the parameters' types."""

import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._errors import MismatchError
from .._native import uncompiled
from .._values.dtypes import THEIRS
from .walker import Later, Mode, Walker, cannot_be_sharded, joined

_OF_PARAMETERS = ("params", "param_names")
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
"""In torch's own optimizers these have their parameter's shape."""


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrapper, or the optimizer itself."""
    return optimizer.optimizer if type(optimizer).__name__ == "AcceleratedOptimizer" else optimizer


def _plain(names: list[str]) -> list[str]:
    """The names, without the parts that `torch.compile` and DDP add."""
    return [uncompiled(name).removeprefix("module.") for name in names]


def _expect_the_saved_order(walker: Walker, parameters: list[Any], name: str) -> None:
    """Fails if a module's parameters have changed their order since the save.

    An optimizer with no names pairs moments with parameters by position, so it would silently give
    them to the wrong ones.
    """
    known = (walker.saved_positions.get(id(each)) for each in parameters)
    for first, second in itertools.pairwise(filter(None, known)):
        (module, now, saved), (next_module, next_now, next_saved) = first, second
        if module == next_module and now < next_now and saved > next_saved:
            raise MismatchError(
                f"{name!r} goes by positions, and the model's parameters were saved in another "
                "order; declare them as before, or give optimizers named_parameters()"
            )


def _saved_keys(walker: Walker, group: dict[str, Any], name: str) -> list[Any]:
    """The key of each parameter's saved state: by its name if both sides have names."""
    keys = walker.read(f"{name}.params")
    if len(keys) != len(group["params"]):
        raise MismatchError(f"{name!r} has {len(group['params'])} parameters, and had {len(keys)}")
    has_names = walker.plan.kind(f"{name}.param_names")
    saved = walker.read(f"{name}.param_names") if has_names else keys
    own = group.get("param_names") or [
        walker.survey.parameter_names.get(id(p)) for p in group["params"]
    ]
    if not all(isinstance(each, str) for each in (*saved, *own)):
        _expect_the_saved_order(walker, group["params"], name)
        return list(keys)
    by_name = dict(zip(_plain(saved), keys, strict=True))
    if sorted(by_name) == sorted(_plain(own)):
        return [by_name[each] for each in _plain(own)]
    # The names differ. Those from a module may lack a prefix that the optimizer was given, and two
    # modules may have the same ones. So we go by position, if each pair agrees but for a prefix.
    if all(
        old.endswith(new) or new.endswith(old)
        for old, new in zip(_plain(saved), _plain(own), strict=True)
    ):
        return list(keys)
    other = next(pair for pair in zip(own, saved, strict=True) if pair[0] != pair[1])
    raise MismatchError(f"{name!r} has the parameter {other[0]!r}, and had {other[1]!r}")


def _new_tensor(walker: Walker, parameter: Any, name: str, device: Any) -> torch.Tensor | None:
    if (form := walker.plan.form(name)) is None or form[0] not in THEIRS:
        return None
    dtype, shape = getattr(torch, THEIRS[form[0]]), form[1]
    if not is_lazy(parameter) and shape == list(parameter.shape):
        if walker.choices.cast and shape and dtype.is_floating_point:
            dtype = parameter.dtype if parameter.is_floating_point() else dtype
        return torch.empty_like(parameter, dtype=dtype, device=device, requires_grad=False)
    if shape and walker.survey.is_sharded(parameter):
        raise cannot_be_sharded(name)
    return torch.empty(shape, dtype=dtype, device=device)


def _state_of(walker: Walker, optimizer: Any, group: Any, parameter: Any, name: str) -> Any:
    """Plans one parameter's state. Returns a function that gives it, once it has been filled."""
    live = optimizer.state.get(parameter, {})
    entries: dict[Any, tuple[Any, Later]] = {}
    for key in walker.plan.keys(name):
        child, old = joined(name, key), live.get(key)
        # torch counts steps on the host, unless a kernel or a captured graph reads them.
        is_on_host = key == "step" and not (group.get("capturable") or group.get("fused"))
        device = "cpu" if is_on_host or parameter.is_meta else parameter.device
        if old is None:
            is_moment = key in _MOMENTS and type(optimizer).__module__.startswith("torch.optim")
            is_moment &= not is_lazy(parameter)
            saved_form = walker.plan.form(child)
            if is_moment and saved_form and saved_form[1] != list(parameter.shape):
                raise MismatchError(
                    f"{child!r} does not have its parameter's shape, {parameter.shape}"
                )
            old = _new_tensor(walker, parameter, child, device)
        if old is None:
            walker.plan.claim(child)
            entries[key] = (walker.read(child, device), None)
        else:
            is_filled = torch.is_tensor(old) and walker.plan.form(child)
            entries[key] = (
                old,
                walker.restore(old, child, Mode.STRICT if is_filled else Mode.STATE),
            )
    walker.plan.pass_over(name)
    return lambda: {key: later() if later else old for key, (old, later) in entries.items()}


def _set_settings(group: dict[str, Any], saved: dict[str, Any], rates: dict[int, Any]) -> None:
    """Gives a group its saved settings, such as the learning rate.

    A setting that is a tensor is filled in place. If several groups share that tensor but were
    saved with different values, the later groups get their own. `rates` has the value that each
    such tensor has been given, by its id.
    """
    for key, value in saved.items():
        old = group.get(key)
        is_number = isinstance(value, int | float) or (
            torch.is_tensor(value) and value.numel() == 1
        )
        if torch.is_tensor(old) and is_number and rates.setdefault(id(old), value) == value:
            group[key] = old if old is value else old.fill_(float(value))
        elif key not in _OF_PARAMETERS:
            group[key] = value


def _only_sets_state(optimizer: Any) -> bool:
    hooks = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    is_stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    return is_stock and not any(getattr(optimizer, name, None) for name in hooks)


def _values_of(planned: dict[str, Later]) -> dict[str, Any]:
    return {key: later() if later else None for key, later in planned.items()}


def restore_optimizer(walker: Walker, optimizer: Any, name: str | None) -> None:
    optimizer, plan = unwrapped(optimizer), walker.plan
    groups_name, state_name = joined(name, "param_groups"), joined(name, "state")
    if plan.kind(groups_name) != "list" or not (
        plan.kind(state_name) and hasattr(optimizer, "state")
    ):
        walker.through_state(optimizer, name)
        return
    groups, saved_count = optimizer.param_groups, len(plan.keys(groups_name))
    if saved_count != len(groups):
        raise MismatchError(f"{groups_name!r} has {len(groups)} groups, and had {saved_count}")

    settings, states, of_parameters = [], {}, set()
    for at, group in enumerate(groups):
        group_name = joined(groups_name, at)
        own = {key: value for key, value in group.items() if key not in _OF_PARAMETERS}
        settings.append(walker.restore(own, group_name, Mode.STATE))
        for parameter, key in zip(
            group["params"], _saved_keys(walker, group, group_name), strict=True
        ):
            of_parameters.add(key)
            if not plan.kind(entry := joined(state_name, key)):
                continue
            is_known = id(parameter) in walker.survey.parameter_names or isinstance(key, str)
            if walker.survey.is_sharded(parameter) and not (
                is_known or optimizer.state.get(parameter)
            ):
                raise cannot_be_sharded(state_name)
            states[parameter] = _state_of(walker, optimizer, group, parameter, entry)
    if not plan.keys(state_name):
        plan.pass_over(state_name)
    # Some optimizers keep counts of their own among their parameters' states.
    shared = {
        key: walker.restore(None, joined(state_name, key), Mode.STATE)
        for key in plan.keys(state_name)
        if key not in of_parameters and isinstance(key, str)
    }
    others = [key for key in plan.keys(name) if key not in ("state", "param_groups")]
    extra = {key: walker.restore(None, joined(name, key), Mode.STATE) for key in others}

    def load() -> None:
        state = {parameter: make() for parameter, make in states.items()}
        counts = _values_of(shared)
        rates: dict[int, Any] = {}
        for group, later in zip(groups, settings, strict=True):
            _set_settings(group, later() if later else {}, rates)
        if _only_sets_state(optimizer) and not extra:
            optimizer.state.clear()
            optimizer.state.update(state)
            # This brings the state of an older torch up to date.
            optimizer.__setstate__({"state": optimizer.state, "param_groups": groups})
            optimizer.state.update(counts)
        else:
            _load_through_its_own(optimizer, state, counts, _values_of(extra))

    walker.actions.append(load)


def _load_through_its_own(
    optimizer: Any, state: dict[Any, Any], counts: dict[str, Any], extra: dict[str, Any]
) -> None:
    """Calls the optimizer's own `load_state_dict`, for a class or a hook that does more there.

    Where that call has only copied or cast one of our tensors, our tensor is put back afterwards.
    """
    groups = [dict(group) for group in optimizer.param_groups]
    positions = {p: at for at, p in enumerate(p for group in groups for p in group["params"])}
    packed = [group | {"params": [positions[p] for p in group["params"]]} for group in groups]
    by_position = {positions[parameter]: dict(entries) for parameter, entries in state.items()}
    optimizer.load_state_dict({"state": by_position | counts, "param_groups": packed, **extra})
    pairs = [(entries, optimizer.state.get(parameter, {})) for parameter, entries in state.items()]
    for ours, theirs in (*pairs, *zip(groups, optimizer.param_groups, strict=False)):
        for key, tensor in ours.items():
            copy = theirs.get(key)
            if (
                torch.is_tensor(tensor)
                and type(copy) is type(tensor)
                and copy.equal(tensor.to(copy))
            ):
                theirs[key] = tensor


def leave_out_idle(walker: Walker, state_dict: dict[Any, Any], name: str | None) -> None:
    """Removes from an optimizer's `state_dict` the entries of parameters with no saved state.

    A parameter that never had a gradient has none, although torch's `get_state_dict` makes it one.
    """
    groups, state = joined(name, "param_groups"), joined(name, "state")
    lists = (f"{groups}.{at}.params" for at in walker.plan.keys(groups))
    known = {key for each in lists if walker.plan.kind(each) for key in walker.read(each)}
    entries = (joined(state, key) for key in state_dict["state"] if key in known)
    walker.left_out |= {entry for entry in entries if not walker.plan.kind(entry)}
