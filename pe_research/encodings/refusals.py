"""Refusals of partners and grids that would be accepted and then not honoured."""

from pe_research.core import Encoding, Setup, UsageError


def refuse_partners(method: Encoding, setup: Setup, hooks: tuple[str, ...], reason: str) -> None:
    """Refuses a partner that uses one of `hooks` in a layer where `method` acts."""
    every = range(setup.dims.layers)
    for partner in setup.partners:
        meet = set(method.layers or every) & set(partner.layers or every)
        if meet and any(partner.overrides(hook) for hook in hooks):
            raise UsageError(
                f"{method.name} and {partner.name} cannot share layer {min(meet)}: {reason}. "
                "Keep one, or give them different layers."
            )


def require_table(method: Encoding, option: str, setup: Setup) -> None:
    """For a method whose table has a row for each position below the value of `option`."""
    setup.require_whole_numbers(method.name)
    if setup.span > (size := getattr(method, option)):
        raise UsageError(
            f"{method.name} has a table of {size} positions but would be shown {setup.span}. "
            f"Write {method.name}({option}={setup.span}), or show it fewer."
        )


def require_training_grid(name: str, setup: Setup, remedy: str) -> None:
    """For a method with parameters for each patch, and no rule for resizing them."""
    if setup.grid != setup.dims.train_grid:
        raise UsageError(
            f"{name} has parameters for each patch of the training grid, and cannot change its "
            f"grid. Keep eval.resolutions to train.resolution, or {remedy}."
        )


def require_patch_queries(method: Encoding, setup: Setup) -> None:
    """In the last layer only the class token counts, and this method gives it no position."""
    if setup.dims.class_token and min(method.layers or (0,)) == setup.dims.layers - 1:
        raise UsageError(
            f"{method.name} gives a class token no position, so in the last layer alone it has no "
            "effect. Give it an earlier layer, or set model.pool to 'mean'."
        )


def require_grid_positions(name: str, setup: Setup) -> None:
    """For a method that takes positions to be cells of the grid."""
    if not setup.in_order:
        raise UsageError(
            f"{name} needs each patch's own row and column. Remove the position scheme before it."
        )
